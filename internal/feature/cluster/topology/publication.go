package topology

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/model"
)

// Publication is every identity that other nodes may have been told for this node's
// addresses. It has a line for each pair, and stays text because an ADD needs only one.
type Publication string

// AnyPublication stands for one that is lost, by which any address may be anyone's.
const AnyPublication Publication = "\n*"

// With returns the publication with the containers added.
func (p Publication) With(containers []model.Container) Publication {
	lines := strings.Split(string(p), "\n")
	for _, c := range containers {
		for _, addr := range c.Addrs {
			lines = append(lines, addr.String()+" "+quoted(c.Job))
		}
	}
	slices.Sort(lines)
	return Publication(strings.Join(slices.Compact(lines), "\n"))
}

// IsLost reports whether the publication is, or was made from, AnyPublication. That line sorts first.
func (p Publication) IsLost() bool { return strings.HasPrefix(string(p), string(AnyPublication)) }

// DiffersIn returns the addresses for which two publications that are not lost have other identities.
func (p Publication) DiffersIn(other Publication) (addrs []netip.Addr) {
	occurrences := map[string]int{}
	for line := range strings.SplitSeq(string(p)+"\n"+string(other), "\n") {
		occurrences[line]++
	}
	for line, n := range occurrences {
		text, _, _ := strings.Cut(line, " ")
		if addr, err := netip.ParseAddr(text); err == nil && n == 1 {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// Of returns the identities of an address, as text.
func (p Publication) Of(addr netip.Addr) (told []string) {
	if p.IsLost() {
		return []string{"*"}
	}
	start := "\n" + addr.String() + " "
	for _, rest, found := strings.Cut(string(p), start); found; _, rest, found = strings.Cut(rest, start) {
		line, _, _ := strings.Cut(rest, "\n")
		told = append(told, line)
	}
	return told
}

// Contradicts reports whether other nodes may take one of addrs for another job's.
func (p Publication) Contradicts(job model.Job, addrs []netip.Addr) bool {
	return slices.ContainsFunc(addrs, func(addr netip.Addr) bool {
		return slices.ContainsFunc(p.Of(addr), func(told string) bool { return told != quoted(job) })
	})
}

func quoted(job model.Job) string {
	job = job.Identity()
	return strconv.Quote(job.Namespace) + " " + strconv.Quote(job.ID) + " " + strconv.Quote(job.Group)
}
