package dropin

import (
	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// loopback raises lo on ADD and CHECK. Its DEL does nothing: lo goes with the namespace, and a
// failure here would hide the other steps' success.
func (s step) loopback() error {
	if s.call.Command != config.Add && s.call.Command != config.Check {
		return nil
	}
	netns, err := sandbox.OfCall(s.call.Netns)
	if err != nil {
		return err
	}
	defer netns.Close()
	if err := netns.LoopbackUp(); err != nil {
		return err
	}
	switch {
	case s.call.Command == config.Check:
		return nil
	case s.input.Has("prevResult"):
		return s.deliverPrev()
	}
	return s.deliverLoopback(netns)
}

// deliverLoopback gives the result that the stock plugin gives when it is first in a conflist.
func (s step) deliverLoopback(netns *sandbox.Netns) error {
	addrs, err := netns.LoopbackAddrs()
	if err != nil {
		return err
	}
	res := &current.Result{
		CNIVersion: current.ImplementedSpecVersion,
		Interfaces: []*current.Interface{{Name: "lo", Mac: "00:00:00:00:00:00", Sandbox: s.call.Netns}},
	}
	for _, addr := range addrs {
		res.IPs = append(res.IPs, &current.IPConfig{Interface: new(0), Address: *model.IPNet(addr)})
	}
	return s.deliver(res)
}
