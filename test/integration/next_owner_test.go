package integration

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// holdUpHelpers keeps every process from working off the backlog until resume is called.
func holdUpHelpers(h *lab.Host) (resume func()) {
	h.Must(os.MkdirAll(backlogDir, 0o700))
	backlog, err := os.Open(backlogDir)
	h.Must(err)
	h.Must(syscall.Flock(int(backlog.Fd()), syscall.LOCK_EX))
	return func() { h.Must(backlog.Close()) }
}

// heirOf returns a container that asks for the addresses of another.
func heirOf(h *lab.Host, former *lab.Container, id string, hostPorts ...int) *lab.Container {
	heir := h.Container(id, hostPorts...)
	heir.Args = append(heir.Args, [2]string{"IP", former.IP() + "," + former.IP6()})
	return heir
}

// flowsWith counts the tracked UDP flows that have one of c's addresses at either end.
func flowsWith(h *lab.Host, c *lab.Container) int {
	table := h.Sh("conntrack -L -p udp -f ipv4; conntrack -L -p udp -f ipv6")
	return strings.Count(table, "src="+c.IP()+" ") + strings.Count(table, "src="+c.IP6()+" ")
}

// talk starts four UDP flows: in each family one from c, and one to its host port.
func talk(h *lab.Host, c *lab.Container, hostPort int) {
	h.T.Helper()
	h.Must(answeredBy("far", dialUDP(h, c.Netns, lab.FarV4, lab.Port), dialUDP(h, c.Netns, lab.FarV6, lab.Port)))
	h.Must(answeredBy(c.Name, dialUDP(h, h.LAN, lab.HostV4, hostPort), dialUDP(h, h.LAN, lab.HostV6, hostPort)))
}

func TestNextOwnerOfAnAddressHasOnlyItsOwnFlows(t *testing.T) {
	for name, heirKeys := range map[string][]string{"builtin": {dualStack, builtin}, "delegates": {dualStack}} {
		t.Run(name, func(t *testing.T) {
			lab.Both(t, func(h *lab.Host) {
				lab.UnderInit()
				h.Connect()
				fast, n := h.Network("apps", dualStack, builtin), h.Network("apps", heirKeys...)
				first := fast.Add(h.Container("first", 8080))
				awaitHelpers(h)
				talk(h, first, 8080)

				resume := holdUpHelpers(h)
				fast.Del(first)
				equal(h, "flows that the DEL has left to its helper", flowsWith(h, first), 4)
				heir := n.Add(heirOf(h, first, "heir", 9090))
				inherited := flowsWith(h, heir)
				talk(h, heir, 9090)
				resume()
				n.Check(heir) // any call takes the backlog up
				awaitHelpers(h)
				if own := flowsWith(h, heir); inherited != 0 || own != 4 {
					h.T.Fatalf("the heir has inherited %d flows and kept %d of its own, want 0 and 4", inherited, own)
				}

				// The addresses change hands twice before a helper runs.
				resume = holdUpHelpers(h)
				fast.Del(heir)
				last := n.Add(heirOf(h, heir, "last", 8080))
				talk(h, last, 8080)
				fast.Del(last)
				resume()
				operate(h, "repair")
				awaitHelpers(h)
				equal(h, "flows once nobody has the addresses", flowsWith(h, last), 0)
			})
		})
	}
}

// Without a helper, a DEL deletes the flows itself, but only after a delegate has freed the addresses.
func TestSlowDelSparesTheNextOwnersFlows(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		n := h.Network("apps", dualStack)
		first := n.Add(h.Container("first", 8080))
		talk(h, first, 8080)

		h.Sh("mkfifo /run/lab/resume")
		h.Shadow("bridge", `real || exit; [ $CNI_COMMAND != DEL ] || { touch /run/lab/freed; cat /run/lab/resume; }`)
		deleted := make(chan error, 1)
		go func() { deleted <- n.TryDel(first) }()
		h.Eventually(func() error {
			_, err := os.Stat("/run/lab/freed")
			return err
		})
		heir := n.Add(heirOf(h, first, "heir", 9090))
		inherited := flowsWith(h, heir)
		talk(h, heir, 9090)
		h.Sh(": >/run/lab/resume")
		h.Must(<-deleted)
		if own := flowsWith(h, heir); inherited != 0 || own != 4 {
			h.T.Fatalf("the heir has inherited %d flows and kept %d of its own, want 0 and 4", inherited, own)
		}
	})
}
