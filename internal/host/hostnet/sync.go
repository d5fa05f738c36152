package hostnet

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
)

// Syncer is the model.Syncer of the host's links. It removes only what Want lists as unused.
type Syncer struct {
	Want model.Links
	// SubnetRoutes also looks for the route that comes with each of a bridge's gateways. That seldom
	// goes by itself, so not every call does.
	SubnetRoutes bool
	// Switched is filled in by Apply: the sysctls that it has changed, other than those of our links.
	Switched []model.SysctlChange
}

// Diff implements model.Syncer.
func (s *Syncer) Diff(context.Context) model.Report {
	return newPass(true).sync(s.Want, s.SubnetRoutes)
}

// Apply implements model.Syncer.
func (s *Syncer) Apply(context.Context) model.Report {
	p := newPass(false)
	report := p.sync(s.Want, s.SubnetRoutes)
	s.Switched = p.switched
	return report
}

// Indexes returns the indexes of the shared links that exist, by name. A bridge that has lost our MAC is
// listed once more with the one that it has, so that a change of that shows too.
func Indexes(links model.Links) map[string]int { return newPass(true).sharedIndexes(links) }

// Hold reports whether the host's links are as wanted, and the shared ones still have the indexes
// that Indexes once gave.
func Hold(want model.Links, indexes map[string]int) bool {
	p := newPass(true)
	report := p.sync(want, false)
	return report.Clean() && maps.Equal(p.sharedIndexes(want), indexes)
}

// pass is one pass over the host's links.
type pass struct {
	model.Report
	switched []model.SysctlChange
	dryRun   bool
	// subject names the link that a failure is about. It is empty while forwarding is turned on.
	subject string
	// links holds those that have been looked up, by name.
	links map[string]*model.Link
	// replaced holds the bridges that we made, and that are no longer ours.
	replaced map[string]model.Bridge
	// rejoined holds the bridges that have got a port back, and so may be new to it.
	rejoined map[string]bool
}

func newPass(dryRun bool) *pass {
	return &pass{
		dryRun:   dryRun,
		links:    map[string]*model.Link{},
		replaced: map[string]model.Bridge{},
		rejoined: map[string]bool{},
	}
}

func (s *pass) sync(want model.Links, subnetRoutes bool) model.Report {
	s.removeUnused(want.Unused)
	for _, bridge := range want.Bridges {
		s.subject = bridge.Name
		s.bridge(bridge)
		if slices.Contains(want.Filtered, bridge.Name) {
			s.filter(bridge.Name)
		}
		if subnetRoutes {
			s.subnetRoutes(bridge)
		}
	}
	for _, link := range want.HostLinks {
		s.subject = link.Name
		s.hostLink(link)
	}
	for _, veth := range want.Veths {
		s.subject = veth.Name
		s.veth(veth)
	}
	for _, bridge := range want.Bridges {
		// A stock plugin that has made the bridge anew may set its own MAC again after we have restored ours.
		_, replaced := s.replaced[bridge.Name]
		if s.rejoined[bridge.Name] || (replaced && !s.dryRun) {
			// If it fails, the containers find out when their neighbour entries expire.
			_ = announceBridge(s.index(bridge.Name))
		}
	}
	for _, name := range want.Localnet {
		s.subject = name
		if s.index(name) != 0 {
			s.sysctl(localnet(name), "1")
		}
	}
	for _, route := range want.Routes {
		s.subject = route.Link
		s.route(route)
	}
	for _, subnet := range want.Unreachable {
		s.subject = subnet.String()
		s.unreachable(subnet)
	}
	s.subject = ""
	s.forwarding(want)
	return s.Report
}

// change notes a difference and mends it. It reports whether it is now mended.
func (s *pass) change(kind model.DriftKind, what string, mend func() error) bool {
	s.Drift = append(s.Drift, model.Drift{Kind: kind, What: what})
	if s.dryRun {
		return false
	}
	if err := mend(); err != nil {
		s.fail(what, err)
		return false
	}
	return true
}

// fail files an error under the link in hand.
func (s *pass) fail(what string, err error) {
	s.Fail(model.Failure{Area: model.InLinks, Link: s.subject, Forwarding: s.subject == ""}, fmt.Errorf("%s: %w", what, err))
}

// ensure returns the link, which it creates if need be, or nil.
func (s *pass) ensure(kind, name string, create func() error) *model.Link {
	what := kind + " " + name
	link, err := rtnl.Host.LinkNamed(name)
	if link == nil && err == nil {
		created := s.change(model.LinkDrift, what+" is missing", func() error { return existsIsFine(create()) })
		if !created {
			return nil
		}
		link, err = rtnl.Host.LinkNamed(name)
	}
	switch {
	case err != nil:
		s.fail(what, err)
	case link == nil:
		s.fail(what, errors.New("deleted as soon as it was made"))
	case link.Kind != kind:
		s.fail(what, fmt.Errorf("the name belongs to a %s link; choose another name", link.Kind))
	default:
		s.links[name] = link
		return link
	}
	return nil
}

// index returns a link's index, or 0.
func (s *pass) index(name string) int {
	if s.links[name] == nil && name != "" {
		s.links[name], _ = rtnl.Host.LinkNamed(name)
	}
	if s.links[name] == nil {
		return 0
	}
	return s.links[name].Index
}

func (s *pass) sharedIndexes(links model.Links) map[string]int {
	indexes := map[string]int{}
	for _, name := range links.SharedNames() {
		if index := s.index(name); index != 0 {
			indexes[name] = index
		}
	}
	for _, bridge := range links.Bridges {
		link := s.links[bridge.Name]
		if link != nil && !Ours(link) && bridge.MAC == StableMAC(bridge.Name) {
			indexes[bridge.Name+" "+link.MAC] = link.Index
		}
	}
	return indexes
}

func existsIsFine(err error) error {
	if errors.Is(err, unix.EEXIST) {
		return nil
	}
	return err
}

func (s *pass) up(link *model.Link) {
	if !link.Up {
		s.change(model.LinkDrift, link.Name+" is down", func() error { return netlink.LinkSetUp(rtnl.Device(link.Index)) })
	}
}

// assign gives the link the addresses that it lacks. They skip duplicate
// address detection, so that they work at once.
func (s *pass) assign(link *model.Link, want []netip.Prefix) {
	have, err := rtnl.Host.UsableAddrs(link.Index)
	if err != nil {
		s.fail(link.Name, err)
		return
	}
	for _, addr := range want {
		if slices.Contains(have, addr) {
			continue
		}
		s.change(model.LinkDrift, fmt.Sprintf("%s lacks the address %s", link.Name, addr), func() error {
			request := &netlink.Addr{IPNet: model.IPNet(addr)}
			if addr.Addr().Is6() {
				request.Flags = unix.IFA_F_NODAD
			}
			return existsIsFine(netlink.AddrAdd(rtnl.Device(link.Index), request))
		})
	}
}

// quietIPv6 prepares a link of ours that is still down: it takes no routes from
// containers, and its link-local address is ready at once.
func (s *pass) quietIPv6(link *model.Link, wanted bool) {
	if _, err := sysctl.IPv6(link.Name, "accept_ra").Get(); err != nil {
		return // The host has no IPv6.
	}
	s.sysctl(sysctl.IPv6(link.Name, "accept_ra"), "0")
	s.sysctl(sysctl.IPv6(link.Name, "accept_dad"), "0")
	if wanted {
		s.sysctl(sysctl.IPv6(link.Name, "disable_ipv6"), "0")
	}
}

func anyIPv6(addrs []netip.Prefix) bool {
	return slices.ContainsFunc(addrs, func(p netip.Prefix) bool { return p.Addr().Is6() })
}

func (s *pass) sysctl(key sysctl.Key, want string) {
	if have, _ := key.Get(); have != want {
		s.change(model.SysctlDrift, string(key)+" is not "+want, func() error { return key.Set(want) })
	}
}
