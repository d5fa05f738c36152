package integration

import (
	"os"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// bystander attaches a container to a network of its own, and returns a function
// that fails the test if its DEL cannot get the host lock.
func bystander(h *lab.Host) (del func()) {
	h.T.Helper()
	n := h.Network("other", `"bridge": "other0", "subnets": ["10.9.0.0/24"], "lockTimeout": "5s"`)
	c := n.Add(h.Container("bystander", 7000))
	return func() {
		h.T.Helper()
		if err := n.TryDel(c); err != nil {
			h.T.Errorf("DEL on another network: %v", err)
		}
	}
}

// Only the stock firewall plugin can write the rules for ingressPolicy, so it is
// run again after a flush.
func TestSlowRestoreByADelegateStallsNoOtherNetwork(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		n := h.Network("apps", delegates(bridge("br0", "10.1.0.0/24"), `{"type": "firewall", "backend": "iptables", "ingressPolicy": "same-bridge"}`))
		c, delBystander := n.Add(h.Container("web")), bystander(h)
		restoring := gated(h, "firewall", c, "hold; real")
		h.Sh("iptables -F")
		check := inBackground(h, n.Call("CHECK", c).Cmd())
		if !check.runUntil(restoring.reached) {
			h.T.Fatal("CHECK did not run the firewall plugin")
		}
		delBystander()
		restoring.open()
		check.succeeds("CHECK")
		contains(h, h.Sh("iptables -S"), "-i br0")
	})
}

// watchHostLock has each stock plugin try the host lock before it runs, and returns
// a function that fails the test if one found it held, or if none has run. Calls must
// come one at a time, so that the holder can only be the plugin's own caller.
func watchHostLock(h *lab.Host) (verify func(step string)) {
	const ran, underLock = "/run/lab/ran", "/run/lab/under-lock"
	h.Must(os.MkdirAll(lab.StateDir, 0o700))
	for _, plugin := range []string{"bridge", "macvlan", "host-local", "firewall", "portmap"} {
		// The wait allows for a caller that takes the lock briefly while a plugin runs.
		h.Shadow(plugin, `: >`+ran+`
			[ -e `+underLock+` ] || flock -w 2 `+lab.HostLock+` true || echo "$CNI_COMMAND of `+plugin+`" >`+underLock+`
			real`)
	}
	return func(step string) {
		h.T.Helper()
		if os.Remove(ran) != nil {
			h.T.Errorf("%s ran no delegate", step)
		}
		if what, err := os.ReadFile(underLock); err == nil {
			h.T.Errorf("%s holds the host lock during the %s", step, what)
			h.Must(os.Remove(underLock))
		}
	}
}

func TestNoDelegateRunsUnderTheHostLock(t *testing.T) {
	t.Parallel()
	scenario(t, "ports that only stock portmap can write", func(h *lab.Host) {
		n := h.Network("apps", delegates(bridge("br0", "10.1.0.0/24"), `{"type": "portmap", "conditionsV4": ["!", "-s", "198.51.100.0/24"]}`))
		old, verify := n.Add(h.Container("old", 8080)), watchHostLock(h)
		h.Sh("iptables -t nat -F")
		operate(h, "repair")
		verify("repair after a flush")
		c := n.Add(h.Container("new", 8080))
		verify("an ADD that takes a port over")
		n.Del(c)
		verify("a DEL that gives the port back")
		answers(h, 8080, old)
	}, lab.IPTablesNFT)
	scenario(t, "the host's own lease", func(h *lab.Host) {
		routingLAN(h)
		n, verify := h.Network("apps", `"hostAccess": {}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`)), watchHostLock(h)
		c := n.Add(h.Container("web"))
		verify("the first ADD")
		n.Del(c)
		verify("the last DEL")
	})
	scenario(t, "leftovers", func(h *lab.Host) {
		n := h.Network("apps")
		dead := n.Add(h.Container("dead"))
		interruptAdd(h, n, h.Container("killed"))
		verify := watchHostLock(h)
		operate(h, "repair")
		verify("repair after a killed ADD")
		dead.Die()
		operate(h, "gc")
		verify("gc of a dead container")
	})
	scenario(t, "the drop-in's hand-over", func(h *lab.Host) {
		installDropIn(h)
		h.Conflist(nomadBridge).Add(h.Container("web", 8080))
		verify := watchHostLock(h)
		operate(h, "drop-in", "remove", dropInDir)
		verify("drop-in remove")
	})
}
