package cluster

import (
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"

	"nomad-bridge-cni/test/agent"
)

// addressesIn returns the IPv4 addresses on a namespace's links. One that is being
// made or removed has none.
func addressesIn(path string) (addrs []string) {
	_ = ns.WithNetNSPath(path, func(ns.NetNS) error {
		list, err := netlink.AddrList(nil, netlink.FAMILY_V4)
		for _, addr := range list {
			if !addr.IP.IsLoopback() {
				addrs = append(addrs, addr.IP.String())
			}
		}
		return err
	})
	return addrs
}

// inUse asks the kernel which namespace has each address, among the clients and
// their allocations. It fails the test if two have the same.
func (s *site) inUse(clients []*agent.Agent) map[string]string {
	holders := map[string]string{}
	for _, client := range clients {
		paths, _ := filepath.Glob(client.Machine.Path("/run/netns/*"))
		for _, path := range append(paths, client.Machine.File) {
			for _, addr := range addressesIn(path) {
				// The address may have moved between the two looks, so look again.
				if first := holders[addr]; first != "" && first != path && slices.Contains(addressesIn(first), addr) {
					s.T.Errorf("%s is held twice: in %s and in %s", addr, first, path)
				}
				if addr != client.Address {
					holders[addr] = path
				}
			}
		}
	}
	return holders
}

// witness calls inUse again and again, until stop is called.
func (s *site) witness(clients []*agent.Agent) (stop func()) {
	done := make(chan struct{})
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			select {
			case <-done:
				return
			case <-time.After(250 * time.Millisecond):
				s.inUse(clients)
			}
		}
	})
	return func() {
		close(done)
		wg.Wait()
	}
}
