package integration

import (
	"math/rand/v2"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

// killAfter runs a call and sends SIGKILL after delay: to the plugin alone, or to
// its descendants as well.
func killAfter(cmd *exec.Cmd, delay time.Duration, family bool) error {
	if err := cmd.Start(); err != nil {
		return err
	}
	time.Sleep(delay)
	victims := []int{cmd.Process.Pid}
	if family {
		victims = lab.Descendants(cmd.Process.Pid)
	}
	for _, pid := range victims {
		_ = syscall.Kill(pid, syscall.SIGKILL) // it may have finished
	}
	_ = cmd.Wait()
	return nil
}

func TestSIGKILLAtAnyMoment(t *testing.T) {
	const moments = 12
	lab.Each(t, func(h *lab.Host) {
		lab.UnderInit()
		h.Connect()
		random := rand.New(rand.NewPCG(1, 1))
		for _, n := range []*lab.Network{
			h.Network("apps"),
			h.Network("fast", builtin, `"bridge": "br0", "subnets": ["10.1.0.0/24"]`),
			h.Network("macvlan", `"hostAccess": {}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap)),
		} {
			clean := h.Baseline(n)
			c := h.Container(n.List.Name, 8080)
			// The calls are timed only to spread the kills over them.
			span := map[string]time.Duration{}
			for _, command := range []string{"ADD", "DEL"} {
				start := time.Now()
				n.Call(command, c).Must()
				span[command] = time.Since(start)
			}
			for i := range moments {
				kill := func(command string) {
					delay := time.Duration((float64(i) + random.Float64()) / moments * float64(span[command]))
					h.Must(killAfter(n.Call(command, c).Cmd(), delay, i%2 == 0))
				}
				kill("ADD")
				if i%3 != 0 {
					answers(h, 8080, n.Add(c))
					kill("DEL")
				}
				if i%3 == 1 {
					answers(h, 8080, n.Add(c))
				}
				n.Del(c)
				h.Unchanged(clean)
				bare(h, c)
			}
		}
	})
}

func TestKilledAddIsUndoneByAnotherContainersCall(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps", delegates(bridge("br0", "10.1.0.0/24"), portmap, `{"type": "tuning"}`))
		clean := h.Baseline(n)
		remove := h.Shadow("tuning", `kill -9 $PPID`)
		c := h.Container("killed", 8080)
		if n.TryAdd(c) == nil {
			h.T.Fatal("the ADD was not killed")
		}
		remove()
		// As host-local leaves it when killed between creating and filling a file.
		h.Write(leases+"apps/10.1.0.200", "", 0o600)
		n.Del(n.Add(h.Container("other")))
		h.Unchanged(clean)
		bare(h, c)
	})
}

func TestHalfWrittenHostLeaseGoesWithTheLastContainer(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		n := h.Network("macvlan", `"hostAccess": {}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`))
		c := n.Add(h.Container("web"))
		// This is what a kill before the first write's rename leaves.
		h.Sh(`for lease in ` + lab.StateDir + `/hostlinks/*.json; do mv "$lease" "$lease.tmp"; done`)
		n.Del(c)
		equal(h, "the host's leases", h.Sh("ls "+lab.StateDir+"/hostlinks"), "")
	})
}
