// Package integration tests the built binary with the stock plugins, in
// throwaway namespaces. Tests with "VM" in their name need a kernel feature that
// not every machine has, and are the ones that `make test-vm` runs.
package integration

import (
	"flag"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// sandboxesPerCPU keeps the processors busy. A test spends most of its time waiting:
// for the kernel's grace periods, for duplicate address detection, or for a closed
// port's silence.
const sandboxesPerCPU = 3

func TestMain(m *testing.M) {
	// This sets only a default, as the command line is parsed later. An emulated
	// processor has no time to spare.
	if os.Getenv("LAB_VM") == "" {
		if err := flag.Set("test.parallel", strconv.Itoa(sandboxesPerCPU*runtime.GOMAXPROCS(0))); err != nil {
			panic(err)
		}
	}
	lab.Main(m)
}

// The plugin's error codes, which are a public promise.
const (
	codeVersion         = 1
	codeEnvironment     = 4
	codeIO              = 5
	codeDecode          = 6
	codeConfig          = 7
	codeRetry           = 11
	codeUnavailable     = 50
	codeDelegate        = 100
	codeInterfaceExists = 101
	codePortTaken       = 102
	codeAddressTaken    = 103
	codeNoAddress       = 104
	codeContainerBroken = 105
	codeHost            = 106
	codeIncomplete      = 107
)

const (
	localhost   = "127.0.0.1"
	dualStack   = `"subnets": ["172.26.80.0/20", "fd00:80::/64"]`
	openIngress = `"ingress": "open"`
	portmap     = `{"type": "portmap", "capabilities": {"portMappings": true}}`
	leases      = "/var/lib/cni/networks/"
)

// delegates returns the delegates key for a list of entries.
func delegates(entries ...string) string { return `"delegates": [` + strings.Join(entries, ", ") + `]` }

// bridge returns a gateway bridge entry, with further JSON members.
func bridge(name, subnet string, keys ...string) string {
	return fmt.Sprintf(`{%s}`, strings.Join(append(keys, fmt.Sprintf(`"type": "bridge", "bridge": %q, "isGateway": true, "ipMasq": true,
		"ipam": {"type": "host-local", "subnet": %q, "routes": [{"dst": "0.0.0.0/0"}]}`, name, subnet)), ", "))
}

// lanIPAM leases addresses on the LAN of lab.Host.Connect, in both families.
const lanIPAM = `"ipam": {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}], "ranges": [
	[{"subnet": "192.0.2.0/24", "rangeStart": "192.0.2.100", "rangeEnd": "192.0.2.120", "gateway": "192.0.2.254"}],
	[{"subnet": "2001:db8:1::/64", "rangeStart": "2001:db8:1::100", "rangeEnd": "2001:db8:1::120", "gateway": "2001:db8:1::fe"}]]}`

// lanIPAM4 is lanIPAM without the wait for IPv6's duplicate address detection.
const lanIPAM4 = `"ipam": {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}], "ranges": [
	[{"subnet": "192.0.2.0/24", "rangeStart": "192.0.2.100", "rangeEnd": "192.0.2.120", "gateway": "192.0.2.254"}]]}`

// stockNetwork returns a network that the stock plugins serve by themselves.
func stockNetwork(h *lab.Host, name string, entries ...string) *lab.Network {
	h.T.Helper()
	return h.Conflist(fmt.Sprintf(`{"cniVersion": "1.0.0", "name": %q, "plugins": [%s]}`, name, strings.Join(entries, ", ")))
}

// shape reads a stock conflist of the kind that people run.
func shape(h *lab.Host, name string) string {
	h.T.Helper()
	data, err := os.ReadFile("testdata/" + name + ".conflist")
	h.Must(err)
	return string(data)
}

// answers checks a mapped port from the host, from localhost and from the LAN.
func answers(h *lab.Host, port int, c *lab.Container) {
	h.T.Helper()
	h.Reaches(localhost, port, c.Name)
	if h.LAN != nil {
		h.Reaches(lab.HostV4, port, c.Name)
		h.LAN.Reaches(lab.HostV4, port, c.Name)
	}
}

// together runs f for 0 to n-1 at once, and fails the test on each error.
func together(h *lab.Host, n int, f func(i int) error) {
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() {
			if err := f(i); err != nil {
				h.T.Errorf("call %d: %v", i, err)
			}
		})
	}
	wg.Wait()
}

func contains(h *lab.Host, text string, phrases ...string) {
	h.T.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			h.T.Errorf("%q is missing from:\n%s", phrase, text)
		}
	}
}

func lacks(h *lab.Host, text string, phrases ...string) {
	h.T.Helper()
	for _, phrase := range phrases {
		if strings.Contains(text, phrase) {
			h.T.Errorf("%q should not be in:\n%s", phrase, text)
		}
	}
}

func equal[T comparable](h *lab.Host, what string, got, want T) {
	h.T.Helper()
	if got != want {
		h.T.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// recordOf returns the text of a container's record.
func recordOf(h *lab.Host, c *lab.Container) string {
	h.T.Helper()
	return h.Sh("cat " + recordPath(c))
}

func recordPath(c *lab.Container) string {
	return lab.StateDir + "/attachments/" + c.ID + "@" + c.IfName + ".json"
}

// bare fails the test unless the container has no link but lo.
func bare(h *lab.Host, c *lab.Container) {
	h.T.Helper()
	if links := c.Sh("ip -o link"); strings.Count(links, "\n") != 1 {
		h.T.Errorf("%s still has links:\n%s", c.ID, links)
	}
}
