package lab

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"nomad-bridge-cni/internal/linux/xfrm"
)

// StateDir is where the plugin keeps its records.
const StateDir = "/run/nomad-bridge-cni"

// Snapshot is everything on the host that an attachment can leave behind, one
// thing to a line.
type Snapshot []string

// volatile matches what changes with the carrier or with time. A link gets its
// link-local address and multicast route some time after it gets a carrier.
var volatile = regexp.MustCompile(` linkdown| expires -?\d+sec|(?m:^.*(fe80::|ff00::/8| table local ).*\n)`)

// emptyTable matches what iptables-save prints for a table that was only looked at.
var emptyTable = regexp.MustCompile(`(?m)^(\*\w+|:\w+ ACCEPT|COMMIT)\n`)

// The parts of `ip -o link` and `ip -o addr` that a snapshot keeps. They leave out
// indexes, the carrier and the state of duplicate address detection.
var (
	linkLine = regexp.MustCompile(`(?m)^\d+: ([^@:\s]+)\S* <\S*> mtu \d+ qdisc \S+ (?:master (\S+))?.*$`)
	addrLine = regexp.MustCompile(`(?m)^\d+: (\S+) +inet6? (\S+).*$`)
)

// Snapshot lists links, addresses, routes, leases, records, sysctls and rules.
func (h *Host) Snapshot() Snapshot {
	h.T.Helper()
	rules := emptyTable.ReplaceAllString(h.Rules(), "")
	return slices.Concat(h.linksAndRoutes(), h.guards(), files(), sysctls(), strings.Split(rules, "\n"))
}

func (h *Host) linksAndRoutes() []string {
	h.T.Helper()
	cmd := h.Command("ip", "-o", "-batch", "-")
	cmd.Stdin = strings.NewReader("link\naddr\nroute show table all\n")
	out, err := cmd.Output()
	h.Must(err)
	text := addrLine.ReplaceAllString(linkLine.ReplaceAllString(string(out), "link $1 $2"), "addr $1 $2")
	return strings.Split(strings.TrimSuffix(volatile.ReplaceAllString(text, ""), "\n"), "\n")
}

// guards lists the tc qdiscs that hold filters, but for those that go with a container's veth, and xfrm's blocks.
func (h *Host) guards() (lines []string) {
	h.T.Helper()
	qdiscs, err := netlink.QdiscList(nil)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		h.T.Fatal(err)
	}
	for _, qdisc := range qdiscs {
		link, err := netlink.LinkByIndex(qdisc.Attrs().LinkIndex)
		if err == nil && qdisc.Attrs().Parent == netlink.HANDLE_INGRESS && link.Attrs().NetNsID < 0 {
			lines = append(lines, "qdisc "+qdisc.Type()+" on "+link.Attrs().Name)
		}
	}
	blocks, err := xfrm.Blocks()
	h.Must(err)
	for _, block := range blocks {
		lines = append(lines, fmt.Sprint("xfrm ", block))
	}
	return lines
}

// files lists leases by their paths, and records and locks by theirs below StateDir.
func files() (paths []string) {
	for _, root := range []string{
		"/var/lib/cni/networks", "/run/cni",
		StateDir + "/attachments", StateDir + "/pending", StateDir + "/hostlinks", StateDir + "/locks",
	} {
		_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, _ error) error {
			// There is no entry for a root that has not been created yet.
			if entry != nil && entry.Type().IsRegular() && entry.Name() != "lock" && !strings.HasPrefix(entry.Name(), "last_reserved") {
				paths = append(paths, strings.TrimPrefix(path, StateDir+"/"))
			}
			return nil
		})
	}
	return paths
}

// Baseline attaches and detaches one container, so that the networks' shared
// bridge and rules exist, and returns the state that every DEL must return to.
func (h *Host) Baseline(networks ...*Network) Snapshot {
	h.T.Helper()
	for _, n := range networks {
		c := n.Add(h.Container("baseline", 9))
		n.Del(c)
		c.Die()
	}
	state := h.Snapshot()
	for _, line := range state {
		// The comparison would be blind to whatever every DEL leaves.
		if strings.Contains(line, "baseline") || strings.Contains(line, "CNI-DN-") || strings.Contains(line, "/cni/") ||
			strings.HasPrefix(line, "link veth") || strings.HasPrefix(line, "link nbh-") || strings.Contains(line, ". 9 :") {
			h.T.Errorf("left after DEL: %s", line)
		}
	}
	return state
}

// Diff returns an error that lists what only one of the two has.
func (s Snapshot) Diff(now Snapshot) error {
	counts := map[string]int{}
	for _, line := range s {
		counts[line]--
	}
	for _, line := range now {
		counts[line]++
	}
	var lines []string
	for line, n := range counts {
		if n != 0 {
			lines = append(lines, fmt.Sprintf("%s (%+d)", line, n))
		}
	}
	if len(lines) == 0 {
		return nil
	}
	slices.Sort(lines)
	return fmt.Errorf("the host has changed:\n%s", strings.Join(lines, "\n"))
}

// Unchanged fails the test unless the host is as it was. It allows for the kernel
// removing a dead namespace's links in its own time.
func (h *Host) Unchanged(before Snapshot) {
	h.T.Helper()
	h.Eventually(func() error { return before.Diff(h.Snapshot()) })
}
