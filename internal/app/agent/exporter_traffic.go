package agent

import (
	"cmp"

	"nomad-bridge-cni/internal/core/metrics"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// traffic sums the counters of containers' interfaces by job. A job's sum does not fall
// when one of its allocations leaves, and is dropped with the last.
type traffic struct {
	links map[containerLink]rtnl.Traffic
	jobs  map[networkJob]rtnl.Traffic
}

type containerLink struct {
	sandbox model.Sandbox
	link    model.LinkID
}

type networkJob struct {
	network string
	job     model.Job
}

func (t *traffic) read(records []*model.Attachment) ([]*metrics.Family, error) {
	next := traffic{map[containerLink]rtnl.Traffic{}, map[networkJob]rtnl.Traffic{}}
	host, err := rtnl.HostTraffic()
	for _, rec := range records {
		job := networkJob{rec.Network.Name, model.Job{Namespace: rec.Job.Namespace, ID: rec.Job.ID}}
		sum, begun := next.jobs[job]
		if !begun {
			sum = t.jobs[job]
		}
		for _, iface := range rec.Interfaces {
			if iface.Index == 0 || rec.Sandbox.NSID == model.NoNSID {
				continue
			}
			link := containerLink{rec.Sandbox, iface.LinkID}
			before := t.links[link]
			now, readErr := trafficOf(rec, iface, host)
			err = cmp.Or(err, readErr)
			if now == nil {
				now = &before
			}
			next.links[link] = *now
			sum = plusGrowth(sum, before, *now)
		}
		next.jobs[job] = sum
	}
	*t = next
	return t.families(), err
}

// trafficOf returns nil if the interface is gone. What a veth receives, its other end has sent.
func trafficOf(rec *model.Attachment, iface model.Interface, host map[int]rtnl.Traffic) (*rtnl.Traffic, error) {
	if len(iface.Veths) == 0 {
		return rtnl.Namespace(rec.Sandbox.NSID).Traffic(iface.Index)
	}
	peer, exists := host[iface.Veths[0].Index]
	if !exists {
		return nil, nil
	}
	return &rtnl.Traffic{
		ReceivedPackets: peer.SentPackets, SentPackets: peer.ReceivedPackets, ReceivedBytes: peer.SentBytes, SentBytes: peer.ReceivedBytes,
	}, nil
}

func plusGrowth(sum, before, now rtnl.Traffic) rtnl.Traffic {
	growth := func(before, now uint64) uint64 { return now - min(before, now) }
	sum.ReceivedBytes += growth(before.ReceivedBytes, now.ReceivedBytes)
	sum.SentBytes += growth(before.SentBytes, now.SentBytes)
	sum.ReceivedPackets += growth(before.ReceivedPackets, now.ReceivedPackets)
	sum.SentPackets += growth(before.SentPackets, now.SentPackets)
	return sum
}

func (t *traffic) families() []*metrics.Family {
	families := []*metrics.Family{
		metrics.NewCounter("job_receive_bytes_total", "Bytes that a job's containers have received."),
		metrics.NewCounter("job_transmit_bytes_total", "Bytes that a job's containers have sent."),
		metrics.NewCounter("job_receive_packets_total", "Packets that a job's containers have received."),
		metrics.NewCounter("job_transmit_packets_total", "Packets that a job's containers have sent."),
	}
	for key, sum := range t.jobs {
		for i, value := range []uint64{sum.ReceivedBytes, sum.SentBytes, sum.ReceivedPackets, sum.SentPackets} {
			families[i].Add(float64(value), metrics.JobLabels(key.network, key.job)...)
		}
	}
	return families
}
