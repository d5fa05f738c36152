// Package hostnet reads and changes links, addresses, routes and sysctls, on the
// host and inside containers' network namespaces.
package hostnet

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// State is the host side of one network and of some of its attachments.
type State struct {
	Bridges   []Bridge   `json:"bridges,omitempty"`
	HostLinks []HostLink `json:"hostLinks,omitempty"`
	Forward4  bool       `json:"forward4,omitempty"`
	Forward6  bool       `json:"forward6,omitempty"`
	Ports     []Port     `json:"-"`
	Routes    []Route    `json:"-"`
}

// Kind is the sort of thing that a Change concerns.
type Kind string

// The kinds of change.
const (
	LinkChange   Kind = "link"
	SysctlChange Kind = "sysctl"
)

// Change is one difference that a Sync found.
type Change struct {
	Kind Kind
	What string
}

// Sync makes the host match want, and goes on past errors. With dryRun it only
// compares. It adds and corrects, and removes nothing.
func Sync(want State, dryRun bool) ([]Change, error) {
	s := &syncer{dryRun: dryRun, indexes: map[string]int{}}
	for _, bridge := range want.Bridges {
		s.bridge(bridge)
	}
	for _, link := range want.HostLinks {
		s.hostLink(link)
	}
	for _, port := range want.Ports {
		s.port(port)
	}
	for _, route := range want.Routes {
		s.route(route)
	}
	if want.Forward4 {
		s.sysctl(Forward4, "1")
	}
	if want.Forward6 {
		s.forward6()
	}
	return s.changes, s.err
}

type syncer struct {
	dryRun  bool
	changes []Change
	err     error
	// indexes holds the links that have been looked up, by name.
	indexes map[string]int
}

// change notes a difference and mends it. It reports whether it is now mended.
func (s *syncer) change(kind Kind, what string, mend func() error) bool {
	s.changes = append(s.changes, Change{kind, what})
	return !s.dryRun && !s.fail(what, mend())
}

func (s *syncer) fail(what string, err error) bool {
	if err != nil {
		s.err = errors.Join(s.err, fmt.Errorf("%s: %w", what, err))
	}
	return err != nil
}

// ensure returns the link, which it creates if need be, or nil.
func (s *syncer) ensure(kind, name string, create func() error) *Device {
	what := kind + " " + name
	link, err := DeviceNamed(name)
	if link == nil && err == nil {
		if !s.change(LinkChange, what+" is missing", func() error { return existsIsFine(create()) }) {
			return nil
		}
		if link, err = DeviceNamed(name); link == nil && err == nil {
			err = errors.New("deleted as soon as it was made")
		}
	}
	if err == nil && link.Kind != kind {
		err = fmt.Errorf("the name belongs to a %s link; choose another name", link.Kind)
	}
	if s.fail(what, err) {
		return nil
	}
	s.indexes[name] = link.Index
	return link
}

// index returns a link's index, or 0.
func (s *syncer) index(name string) int {
	if _, known := s.indexes[name]; !known && name != "" {
		if link, _ := DeviceNamed(name); link != nil {
			s.indexes[name] = link.Index
		}
	}
	return s.indexes[name]
}

func existsIsFine(err error) error {
	if errors.Is(err, unix.EEXIST) {
		return nil
	}
	return err
}

func (s *syncer) up(link *Device) {
	if !link.Up {
		s.change(LinkChange, link.Name+" is down", func() error { return netlink.LinkSetUp(device(link.Index)) })
	}
}

// assign gives the link the addresses that it lacks. They skip duplicate
// address detection, so that they work at once.
func (s *syncer) assign(link *Device, have, want []netip.Prefix) {
	for _, addr := range want {
		if slices.Contains(have, addr) {
			continue
		}
		s.change(LinkChange, fmt.Sprintf("%s lacks the address %s", link.Name, addr), func() error {
			request := &netlink.Addr{IPNet: IPNet(addr)}
			if addr.Addr().Is6() {
				request.Flags = unix.IFA_F_NODAD
			}
			return existsIsFine(netlink.AddrAdd(device(link.Index), request))
		})
	}
}

// quietIPv6 prepares a link of ours that is still down: it takes no routes from
// containers, and its link-local address is ready at once.
func (s *syncer) quietIPv6(link *Device, wanted bool) {
	if _, err := LinkSysctl6(link.Name, "accept_ra").Get(); err != nil {
		return // no IPv6 here
	}
	s.sysctl(LinkSysctl6(link.Name, "accept_ra"), "0")
	s.sysctl(LinkSysctl6(link.Name, "accept_dad"), "0")
	if wanted {
		s.sysctl(LinkSysctl6(link.Name, "disable_ipv6"), "0")
	}
}

func anyIPv6(addrs []netip.Prefix) bool {
	return slices.ContainsFunc(addrs, func(p netip.Prefix) bool { return p.Addr().Is6() })
}
