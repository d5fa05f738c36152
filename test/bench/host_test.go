package bench

import (
	"fmt"
	"net/netip"
	"os/exec"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

// host is a throwaway host on which one contender runs one scenario.
type host struct {
	*lab.Host
	plan      plan
	contender contender
	driver    driver
	figures   results
	started   time.Time

	made     int
	nextPort int
	address  netip.Addr
}

const firstPort, lastPort = 2000, 65535

func newHost(t *testing.T, p plan, c contender) *host {
	t.Helper()
	lab.UnderInit()
	h := &host{
		Host: lab.NewHost(t, lab.IPTablesNFT), plan: p, contender: c, started: time.Now(),
		nextPort: firstPort, address: netip.MustParseAddr(gateway),
	}
	h.driver = c.driver(h.Host)
	h.connect()
	h.trackFlows(usualFlows)
	if p.timed {
		h.settle()
		// The first call on a host creates what later ones share, and loads modules.
		first := h.container(usualPorts)
		h.call(add, first)
		h.call(del, first)
	}
	return h
}

// connect gives the host one neighbour. Unlike lab.Host.Connect it does not wait
// for IPv6, which is not measured.
func (h *host) connect() {
	h.LAN = h.NewNetns("lan")
	h.Sh(`ip link add uplink0 type veth peer name eth0 netns lan
		ip addr add ` + lab.HostV4 + `/24 dev uplink0
		ip link set uplink0 up
		ip -n lan addr add ` + lab.LANV4 + `/24 dev eth0
		ip -n lan link set eth0 up
		ip route add default via ` + lab.LANV4)
}

// settle waits until the kernel has destroyed the previous host, which it does in
// the background while holding locks that every call needs. It destroys
// namespaces batch by batch, so when two in a row have gone, so have all before.
func (h *host) settle() {
	for range 2 {
		marker := h.Container("marker")
		h.Sh("ip netns set marker auto")
		marker.Die()
	}
}

// container makes a namespace. None is destroyed before the host is, so that the
// kernel's work on it cannot fall into a timed call.
func (h *host) container(ports int) *container {
	if h.nextPort+ports > lastPort {
		h.nextPort = firstPort + 2*usualPorts*fullHost // beyond those of running containers
	}
	hostPorts := make([]int, ports)
	for i := range hostPorts {
		hostPorts[i] = h.nextPort + i
	}
	h.made, h.nextPort, h.address = h.made+1, h.nextPort+ports, h.address.Next()
	return &container{Netns: h.NewNetns(fmt.Sprint("c", h.made)), mappings: lab.Ports("", hostPorts...), address: h.address}
}

func (h *host) containers(n int) []*container {
	all := make([]*container, n)
	for i := range all {
		all[i] = h.container(usualPorts)
	}
	return all
}

// call returns the milliseconds of a call that must succeed.
func (h *host) call(v verb, c *container) float64 {
	h.T.Helper()
	took, err := h.driver.call(v, c, (*exec.Cmd).Run)
	h.Must(err)
	return took.Seconds() * 1000
}

// reach asks for a container's last port from the LAN, on UDP and TCP. The server
// is then closed: every fork would have to copy its sockets.
func (h *host) reach(c *container) error {
	c.Serve(lab.Port)
	defer c.StopServing()
	return h.LAN.Reach(lab.HostV4, c.lastPort(), c.Name)
}

// repeat takes samples until there are enough, or the time for a figure is spent.
func (h *host) repeat(most int, sample func()) {
	start := time.Now()
	for range min(most, h.plan.samples) {
		if sample(); time.Since(start) > h.plan.budget {
			return
		}
	}
}

// cycle times the ADD and DEL of one more container. An ADD counts only if the
// port then answers.
func (h *host) cycle(adds, dels row, ports int) {
	var added, deleted []float64
	h.repeat(h.plan.samples, func() {
		c := h.container(ports)
		added = append(added, h.call(add, c))
		h.Must(h.reach(c))
		deleted = append(deleted, h.call(del, c))
	})
	h.record(figure{Row: adds, Samples: added})
	h.record(figure{Row: dels, Samples: deleted})
}

// cycleWithoutPorts times the ADD of one more container that maps no port. It counts only if the
// container then reaches its gateway.
func (h *host) cycleWithoutPorts(adds row) {
	var added []float64
	h.Serve(lab.Port)
	defer h.StopServing()
	h.repeat(h.plan.samples, func() {
		c := h.container(0)
		added = append(added, h.call(add, c))
		c.Reaches(gateway, lab.Port, h.Name)
		h.call(del, c)
	})
	h.record(figure{Row: adds, Samples: added})
}

func (h *host) record(f figure) {
	f.Contender = h.contender
	h.figures = append(h.figures, f)
	h.progress(f.Row.title() + ": " + f.cell())
}

func (h *host) progress(text string) {
	if h.plan.timed {
		fmt.Printf("%5.0f s  %-16s  %s\n", time.Since(h.started).Seconds(), h.contender, text)
	}
}
