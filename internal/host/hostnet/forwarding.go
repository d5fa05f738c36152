package hostnet

import (
	"os"
	"os/exec"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
)

// forwarding turns on the host-wide switches. These are the only sysctls that do not go
// with a link of ours, so it notes what they were.
func (s *pass) forwarding(want model.Links) {
	for _, family := range model.Families {
		if !asksForForwarding(want, family) || Forwards(family) {
			continue
		}
		if family == model.IPv6 {
			if err := s.keepRouterAdvertisements(); err != nil {
				s.fail("list links", err)
				continue
			}
		}
		if weTurnOn(want, family) {
			s.hostSysctl(ForwardingSwitch(family), "1")
		}
	}
}

// ForwardingSwitch names a family's host-wide switch.
func ForwardingSwitch(family model.Family) sysctl.Key {
	if family == model.IPv6 {
		return sysctl.Forward6
	}
	return sysctl.Forward4
}

// Forwards reports whether a family's host-wide switch is on.
func Forwards(family model.Family) bool {
	if family == model.IPv6 {
		return rtnl.Forwards(unix.AF_INET6)
	}
	return rtnl.Forwards(unix.AF_INET)
}

// NeedsForwarding reports whether Apply, or a delegate after it, sees to it that a family is forwarded.
func NeedsForwarding(want model.Links, family model.Family) bool {
	delegateTurnsOn := want.DelegateForwards && !want.Idle
	return weTurnOn(want, family) || delegateTurnsOn
}

// weTurnOn reports whether Apply turns a family's switch on, if it is off.
func weTurnOn(want model.Links, family model.Family) bool {
	return asksForForwarding(want, family) && !leftToDocker(want)
}

func asksForForwarding(want model.Links, family model.Family) bool {
	if family == model.IPv6 {
		return want.Forward6
	}
	return want.Forward4
}

// leftToDocker reports whether forwarding is to stay off for now. Docker makes DROP the
// policy of FORWARD only if it is the one to turn forwarding on, and it may start at
// any time, as on the first use of its socket.
func leftToDocker(want model.Links) bool {
	if !want.Idle {
		return false
	}
	_, daemonErr := exec.LookPath("dockerd")
	_, socketErr := os.Stat("/run/docker.sock")
	return daemonErr == nil || socketErr == nil
}

// keepRouterAdvertisements prepares for IPv6 forwarding, whether we turn that on or Docker
// does. The kernel then drops the default routes that router advertisements gave to links
// with accept_ra=1, and ignores further ones. A value of 2 keeps those links as they were.
func (s *pass) keepRouterAdvertisements() error {
	links, err := rtnl.Host.Links()
	for _, link := range links {
		if link.Name == "lo" || link.Master != 0 {
			continue
		}
		acceptRA := sysctl.IPv6(link.Name, "accept_ra")
		forwarding, _ := sysctl.IPv6(link.Name, "forwarding").Get()
		if isOn(acceptRA) && forwarding == "0" {
			s.hostSysctl(acceptRA, "2")
		}
	}
	return err
}

func (s *pass) hostSysctl(key sysctl.Key, want string) {
	before, _ := key.Get()
	changed := s.change(model.SysctlDrift, string(key)+" is not "+want, func() error { return key.Set(want) })
	if changed {
		s.switched = append(s.switched, model.SysctlChange{Key: string(key), From: before, To: want})
	}
}

func isOn(key sysctl.Key) bool {
	value, _ := key.Get()
	return value == "1"
}
