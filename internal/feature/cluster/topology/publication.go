package topology

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/model"
)

// Publication has every job that the other nodes may have been told of, for each of this node's
// addresses. It is text with a line for each pair, sorted, and each line follows a newline:
//
//	10.64.1.2 "namespace" "job" "group"
//
// It is never parsed as a whole, because an ADD needs only the lines of its own addresses.
type Publication string

// AnyPublication takes the place of a publication that is lost. It says that the other nodes may
// take any address for any job's.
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

// IsLost reports whether the publication is AnyPublication, or was made from it. Its line sorts
// before every address, so it stays at the start.
func (p Publication) IsLost() bool { return strings.HasPrefix(string(p), string(AnyPublication)) }

// DiffersIn returns the addresses for which two publications name different jobs. Neither may be lost.
func (p Publication) DiffersIn(other Publication) (addrs []netip.Addr) {
	occurrences := map[string]int{}
	for line := range strings.SplitSeq(string(p)+"\n"+string(other), "\n") {
		occurrences[line]++
	}
	for line, n := range occurrences {
		text, _, _ := strings.Cut(line, " ")
		addr, err := netip.ParseAddr(text)
		inOnlyOne := n == 1
		if err == nil && inOnlyOne {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// Of returns the jobs that the publication names for an address, as they stand in its lines.
func (p Publication) Of(addr netip.Addr) (told []string) {
	if p.IsLost() {
		return []string{"*"}
	}
	start := "\n" + addr.String() + " "
	rest := string(p)
	for {
		_, after, found := strings.Cut(rest, start)
		if !found {
			return told
		}
		job, _, _ := strings.Cut(after, "\n")
		told = append(told, job)
		rest = after
	}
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
