package integration

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

const (
	helperName = "nomad-bridge-cni-helper"
	backlogDir = lab.StateDir + "/flows"
)

// processesWith returns those whose file below /proc has the text.
func processesWith(file, text string) (pids []int) {
	paths, _ := filepath.Glob("/proc/[0-9]*/" + file) // the pattern is valid
	for _, path := range paths {
		if content, _ := os.ReadFile(path); strings.Contains(string(content), text) {
			pid, _ := strconv.Atoi(strings.Split(path, "/")[2])
			pids = append(pids, pid)
		}
	}
	return pids
}

func helpers() []int { return processesWith("cmdline", helperName+"\x00") }

func zombies() []int { return processesWith("stat", ") Z ") }

// awaitHelpers waits until the helper processes have done their work and ended.
func awaitHelpers(h *lab.Host) {
	h.T.Helper()
	h.Eventually(func() error {
		if left, _ := os.ReadDir(backlogDir); len(left)+len(helpers()) > 0 {
			return fmt.Errorf("the helpers %v are at work on %v", helpers(), left)
		}
		return nil
	})
}

// steadySender returns a UDP flow from the LAN to port 8080, and a check of who answers it.
func steadySender(h *lab.Host) (expect func(server string)) {
	conn, err := h.LAN.Dial(lab.UDP, lab.HostV4, 8080, time.Second)
	h.Must(err)
	return func(server string) {
		h.T.Helper()
		answer, _ := lab.Exchange(conn, map[bool]time.Duration{true: 100 * time.Millisecond, false: 3 * time.Second}[server == ""])
		equal(h, "who answers the steady sender", answer.Server, server)
	}
}

func flowsOf(h *lab.Host, c *lab.Container) int {
	return strings.Count(h.Sh("conntrack -L -p udp"), "src="+c.IP()+" ")
}

func TestHelperClearsStaleFlows(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		lab.UnderInit()
		h.Connect()
		n := h.Network("apps", builtin)
		bystander := n.Add(h.Container("bystander"))
		bystander.Reaches(lab.FarV4, lab.Port, "far")
		expect := steadySender(h)
		expect("")
		first, second := h.Container("first", 8080), h.Container("second", 8080)
		for _, c := range []*lab.Container{first, second} {
			n.Add(c)
			awaitHelpers(h)
			expect(c.Name)
			c.Reaches(lab.FarV4, lab.Port, "far")
		}
		for i, c := range []*lab.Container{second, first} {
			n.Del(c)
			awaitHelpers(h)
			equal(h, "flows to or from "+c.Name, flowsOf(h, c), 0)
			expect([]string{"first", ""}[i])
		}
		equal(h, "the bystander's flows", flowsOf(h, bystander), 1)
	})
}

// A helper has a low priority, so on a busy host later calls overtake it.
func TestLateHelperSparesTheNextOwnersFlows(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		lab.UnderInit()
		h.Connect()
		fast := h.Network("apps", builtin)
		first := fast.Add(h.Container("first", 8080))
		awaitHelpers(h)
		slow := h.Network("apps") // its calls leave nothing to a helper
		overtaken := func(early func(), next *lab.Container) {
			backlog, err := os.Open(backlogDir)
			h.Must(err)
			h.Must(syscall.Flock(int(backlog.Fd()), syscall.LOCK_EX))
			early()
			slow.Add(next)
			steadySender(h)(next.Name)
			h.Must(backlog.Close())
			slow.Check(next) // any call takes the backlog up
			awaitHelpers(h)
			equal(h, "flows to "+next.Name, flowsOf(h, next), 1)
		}
		heir := h.Container("heir", 8080)
		heir.Args = append(heir.Args, [2]string{"IP", first.IP()})
		overtaken(func() { fast.Del(first) }, heir)
		overtaken(func() { fast.Add(h.Container("loser", 8080)) }, h.Container("winner", 8080))
	})
}

func TestHelperHoldsNothingAndLosesNothing(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		lab.UnderInit()
		h.Connect()
		n := h.Network("apps", builtin, delegates(bridge("br0", "10.1.0.0/24"), portmap, `{"type": "tuning"}`))
		clean, expect := h.Baseline(n), steadySender(h)
		// The next call starts no helper until init has collected the last.
		add := func(c *lab.Container) *lab.Container {
			n.Add(c)
			awaitHelpers(h)
			h.Eventually(func() error {
				_, err := h.Try("test ! -e /proc/$(cat " + lab.StateDir + "/helper.pid)/stat")
				return err
			})
			return c
		}
		c := add(h.Container("web", 8080))
		expect("web")

		// The helper hangs on this, once it has deleted the link.
		trap := backlogDir + "/0.json"
		h.Shadow("tuning", `[ $CNI_COMMAND != DEL ] || mkfifo `+trap+`; real`)
		reader, writer, err := os.Pipe()
		h.Must(err)
		cmd := n.Call("DEL", c).Cmd()
		cmd.ExtraFiles = []*os.File{writer}
		_, err = lab.Output(cmd) // which waits for the end of both outputs
		h.Must(errors.Join(err, clean.Diff(h.Snapshot()), writer.Close(), reader.SetDeadline(time.Now().Add(10*time.Second))))
		bare(h, c)
		_, err = io.ReadAll(reader)
		h.Must(err)
		hung := helpers()
		if len(hung) != 1 {
			h.T.Fatalf("got the helpers %v, want one", hung)
		}
		lacks(h, h.Sh(fmt.Sprintf("ls -l /proc/%d/fd || :; cat /proc/%[1]d/environ", hung[0])), "pipe:", "lock", "net:", "CNI_")

		h.Must(syscall.Kill(hung[0], syscall.SIGKILL))
		h.Eventually(func() error {
			if err := syscall.Kill(hung[0], 0); err == nil {
				return errors.New("the helper lives")
			}
			return os.Remove(trap)
		})
		equal(h, "flows that the killed helper has left", flowsOf(h, c), 1)
		h.Network("other").Call("STATUS", nil).Set("cniVersion", `"1.1.0"`).Must()
		equal(h, "flows after any next call", flowsOf(h, c), 0)

		// One that dies before it gets to the link leaves that to the DEL.
		signalInDel := func(signal string) {
			h.Shadow("tuning", `[ $CNI_COMMAND != DEL ] || for pid in $(cat /proc/$PPID/task/*/children); do
				if grep -q `+helperName+` /proc/$pid/cmdline; then kill -`+signal+` $pid; touch /run/`+signal+`; fi; done; real`)
		}
		signalInDel("KILL")
		n.Del(add(c))
		h.Sh("test -e /run/KILL")
		h.Must(clean.Diff(h.Snapshot()))
		bare(h, c)

		// One that is held up spares the next namespace to get the same small ID.
		signalInDel("STOP")
		former, heir := h.Container("former"), h.Container("heir")
		h.Sh("ip netns set former 77")
		n.Del(add(former))
		former.Die()
		h.Sh("test -e /run/STOP; ip netns set heir 77")
		n.Add(heir)
		for _, pid := range helpers() {
			_ = syscall.Kill(pid, syscall.SIGCONT) // the ADD's own may have ended
		}
		awaitHelpers(h)
		h.Reaches(heir.IP(), lab.Port, "heir")
	})
}

// Here the test is PID 1, and waits for no process that it has not started.
func TestHelperLeavesNoZombies(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		h.Connect()
		n, c, expect := h.Network("apps", builtin), h.Container("web", 8080), steadySender(h)
		h.Baseline(n)
		expect("")
		n.Add(c)
		expect("web")
		n.Del(c)
		equal(h, "helpers and zombies", len(helpers())+len(zombies()), 0)

		// Behind a wrapper, the first zombie is the last.
		h.Write("/run/lab/wrapper", "#!/bin/sh\n"+lab.Binary()+"\nexit $?", 0o755)
		for _, command := range []string{"ADD", "DEL", "ADD", "DEL"} {
			call := n.Call(command, c)
			call.Program = "/run/lab/wrapper"
			call.Must()
			awaitHelpers(h)
			h.Eventually(func() error {
				if got := zombies(); len(got) != 1 {
					return fmt.Errorf("after %s: got the zombies %v, want one", command, got)
				}
				return nil
			})
			expect(map[string]string{"ADD": "web"}[command])
		}
	})
}
