package integration

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/invoke"

	"nomad-bridge-cni/test/lab"
)

// scenario runs body as a subtest, on a new host for each of the firewalls. With
// none named it runs on nftables, the quickest.
func scenario(t *testing.T, name string, body func(h *lab.Host), firewalls ...lab.Firewall) {
	t.Helper()
	if len(firewalls) == 0 {
		firewalls = []lab.Firewall{lab.NFTables}
	}
	t.Run(name, func(t *testing.T) { lab.On(t, firewalls, body) })
}

// routingLAN gives the host an IPv4 neighbour, h.LAN, that has routes to the
// subnets of its containers. Unlike lab.Host.Connect, it waits for nothing.
func routingLAN(h *lab.Host) {
	h.T.Helper()
	h.LAN = h.NewNetns("lan")
	h.Sh(`ip -batch - <<-END
		link add uplink0 type veth peer name eth0 netns lan
		addr add ` + lab.HostV4 + `/24 dev uplink0
		link set uplink0 up
		route add default via ` + lab.LANV4 + `
		END
		ip -n lan -batch - <<-END
		addr add ` + lab.LANV4 + `/24 dev eth0
		link set eth0 up
		route add 10.0.0.0/8 via ` + lab.HostV4 + `
		route add 172.26.0.0/16 via ` + lab.HostV4 + `
		END`)
	h.LAN.Serve(lab.Port)
}

// entryCall prepares a command for one entry of a conflist, so that a test can do
// something between two entries. prevResult is c.Result, if there is one.
func entryCall(h *lab.Host, n *lab.Network, entry int, command string, c *lab.Container) *lab.Call {
	h.T.Helper()
	plugin, call := n.List.Plugins[entry], n.Call(command, c)
	config := map[string]json.RawMessage{}
	h.Must(json.Unmarshal(plugin.Bytes, &config))
	for _, key := range []string{"name", "cniVersion", "runtimeConfig"} {
		config[key] = call.Config[key]
	}
	if c.Result != nil {
		result, err := c.Result.GetAsVersion(n.List.CNIVersion)
		h.Must(err)
		config["prevResult"], err = json.Marshal(result)
		h.Must(err)
	}
	program, err := invoke.FindInPath(plugin.Network.Type, h.Path)
	h.Must(err)
	call.Program, call.Config = program, config
	return call
}

// failedAdd sends an ADD whose bridge plugin fails.
func failedAdd(h *lab.Host, n *lab.Network, c *lab.Container) {
	h.T.Helper()
	defer h.Shadow("bridge", `[ $CNI_COMMAND != ADD ] || fail "out of order"; real`)()
	if n.TryAdd(c) == nil {
		h.T.Fatal("the ADD did not fail")
	}
}

// toRepair returns what `repair --dry-run` finds.
func toRepair(h *lab.Host) (changes []struct{ Kind, What string }) {
	h.T.Helper()
	doc := struct{ Changes any }{&changes}
	h.Must(json.Unmarshal([]byte(operate(h, "repair", "--dry-run", "--json")), &doc))
	return changes
}

func nothingToRepair(h *lab.Host, when string) {
	h.T.Helper()
	if changes := toRepair(h); len(changes) > 0 {
		h.T.Errorf("%s, repair would mend %q", when, changes)
	}
}

// hangAfter is how long a process may run before it counts as hung. It is far
// beyond any timeout that these tests configure.
func hangAfter() time.Duration {
	if os.Getenv("LAB_VM") != "" {
		return 3 * time.Minute
	}
	return 30 * time.Second
}

// background is a process that runs beside the test.
type background struct {
	h        *lab.Host
	cmd      *exec.Cmd
	stdout   bytes.Buffer
	deadline time.Time
	exited   chan struct{}
}

func inBackground(h *lab.Host, cmd *exec.Cmd) *background {
	h.T.Helper()
	b := &background{h: h, cmd: cmd, deadline: time.Now().Add(hangAfter()), exited: make(chan struct{})}
	if cmd.Stdout == nil {
		cmd.Stdout = &b.stdout
	}
	cmd.WaitDelay = time.Second
	h.Must(cmd.Start())
	go func() {
		defer close(b.exited)
		_ = cmd.Wait() // status has the outcome
	}()
	return b
}

func (b *background) done() bool {
	select {
	case <-b.exited:
		return true
	default:
		return false
	}
}

// runUntil waits for a condition, and returns false if the process exits first.
func (b *background) runUntil(condition func() bool) bool {
	b.h.T.Helper()
	for ; !condition(); time.Sleep(5 * time.Millisecond) {
		if b.done() {
			return false
		}
		if time.Now().After(b.deadline) {
			b.h.T.Fatalf("%s hangs", b.cmd)
		}
	}
	return true
}

// status waits for the exit status. A process that hangs fails the test.
func (b *background) status(what string) int {
	b.h.T.Helper()
	select {
	case <-b.exited:
	case <-time.After(time.Until(b.deadline)):
	}
	if !b.done() {
		b.h.T.Errorf("%s still runs after %s", what, hangAfter())
		// It may not die yet: on a dead mount, one lookup waits uninterruptibly for another.
		_ = b.cmd.Process.Kill()
		return -1
	}
	return b.cmd.ProcessState.ExitCode()
}

func (b *background) succeeds(what string) {
	b.h.T.Helper()
	if status := b.status(what); !b.done() {
		b.h.T.FailNow()
	} else if status != 0 {
		b.h.T.Fatalf("%s: exit status %d: %s", what, status, &b.stdout)
	}
}

// gate holds up a plugin's first ADD for one container.
type gate struct {
	h   *lab.Host
	dir string
}

// gated puts a gate into a plugin. script is as for lab.Host.Shadow, and waits
// where it says `hold`.
func gated(h *lab.Host, plugin string, c *lab.Container, script string) gate {
	h.T.Helper()
	g := gate{h, "/run/lab/gate-" + plugin}
	h.Must(os.Mkdir(g.dir, 0o755))
	h.Must(syscall.Mkfifo(g.dir+"/open", 0o600))
	h.Shadow(plugin, fmt.Sprintf(`hold() { exec 3<>%[1]s/open; : >%[1]s/reached; read -r _ <&3; }
		if [ "$CNI_COMMAND $CNI_CONTAINERID" = "ADD %[2]s" ] && mkdir %[1]s/taken 2>/dev/null; then %[3]s; else real; fi`,
		g.dir, c.ID, strings.TrimSpace(script)))
	return g
}

func (g gate) reached() bool {
	_, err := os.Stat(g.dir + "/reached")
	return err == nil
}

// open lets a waiting plugin go on.
func (g gate) open() {
	g.h.T.Helper()
	g.h.Sh("echo 1<>" + g.dir + "/open")
}
