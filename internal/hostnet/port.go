package hostnet

import (
	"errors"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Port is the host's end of a container's veth pair.
type Port struct {
	Name  string `json:"name"`
	Index int    `json:"index"`
	// Bridge is empty for a point-to-point link.
	Bridge   string `json:"bridge,omitempty"`
	Hairpin  bool   `json:"hairpin,omitempty"`
	Isolated bool   `json:"isolated,omitempty"`
	// VLANs is the port's membership, if the bridge filters VLANs.
	VLANs []VLAN `json:"vlans,omitempty"`
	// Localnet lets clients on 127.0.0.1 reach mapped ports.
	Localnet bool `json:"localnet,omitempty"`
}

// VLAN is one VLAN of a bridge port.
type VLAN struct {
	ID       uint16 `json:"id"`
	PVID     bool   `json:"pvid,omitempty"`
	Untagged bool   `json:"untagged,omitempty"`
}

// VLANsOf returns the VLANs that a bridge port is in now.
func VLANsOf(index int) ([]VLAN, error) {
	ports, err := consistent(netlink.BridgeVlanList)
	var vlans []VLAN
	for _, info := range ports[int32(index)] {
		vlans = append(vlans, VLAN{info.Vid, info.PortVID(), info.EngressUntag()})
	}
	return vlans, err
}

func (s *syncer) port(want Port) {
	link, err := DeviceAt(want.Index)
	// A veth cannot lose one end alone, so a missing port is a dead container.
	if s.fail(want.Name, err) || link == nil || link.Kind != "veth" {
		return
	}
	if bridge := s.index(want.Bridge); want.Bridge != "" && (bridge == 0 || link.Master != bridge) {
		s.change(LinkChange, link.Name+" is not a port of "+want.Bridge, func() error { return want.join(bridge) })
	}
	s.up(link)
	if want.Localnet {
		s.sysctl(LinkSysctl4(link.Name, "route_localnet"), "1")
	}
}

func (p Port) join(bridge int) error {
	link := device(p.Index)
	if bridge == 0 {
		return errors.New("the bridge is missing")
	}
	if err := netlink.LinkSetMasterByIndex(link, bridge); err != nil {
		return err
	}
	err := errors.Join(netlink.LinkSetHairpin(link, p.Hairpin), netlink.LinkSetIsolated(link, p.Isolated))
	if len(p.VLANs) > 0 {
		const defaultVLAN = 1
		err = errors.Join(err, netlink.BridgeVlanDel(link, defaultVLAN, false, false, false, true))
	}
	for _, vlan := range p.VLANs {
		err = errors.Join(err, netlink.BridgeVlanAdd(link, vlan.ID, vlan.PVID, vlan.Untagged, false, true))
	}
	return err
}

// Route leads to one container through a link of the host's.
type Route struct {
	To   netip.Addr `json:"to"`
	Link string     `json:"link"`
}

func (s *syncer) route(want Route) {
	what := "the route to " + want.To.String() + " through " + want.Link
	link, err := DeviceNamed(want.Link)
	if s.fail(what, err) || link == nil {
		return
	}
	if have, err := netlink.RouteGet(want.To.AsSlice()); err == nil && len(have) > 0 && have[0].LinkIndex == link.Index {
		return
	}
	s.change(LinkChange, what+" is missing", func() error {
		route := want.through(link)
		// Without a preferred source, the kernel may pick one that the container
		// has no route back to.
		own, err := link.Addrs()
		for _, addr := range own {
			if addr.Addr().Is4() == want.To.Is4() {
				route.Src = addr.Addr().AsSlice()
			}
		}
		return errors.Join(err, netlink.RouteReplace(route))
	})
}

func (r Route) through(link *Device) *netlink.Route {
	return &netlink.Route{LinkIndex: link.Index, Dst: hostNet(r.To), Scope: netlink.SCOPE_LINK}
}

// Remove deletes the route if it exists.
func (r Route) Remove() error {
	link, err := DeviceNamed(r.Link)
	if link == nil {
		return err
	}
	if err := netlink.RouteDel(r.through(link)); !errors.Is(err, unix.ESRCH) {
		return err
	}
	return nil
}
