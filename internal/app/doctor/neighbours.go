package doctor

import (
	"fmt"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
)

// entriesPerAddress is the least that a container's address takes while it is in use: the
// host's entry for it, and the container's for its gateway.
const entriesPerAddress = 2

// checkNeighbourTables reports each table that is full, nearly full, or too small for the running
// containers. The kernel has one for IPv4 and one for IPv6, which the host and all containers share.
func checkNeighbourTables(x *survey.Survey) {
	for _, family := range model.Families {
		t, found, err := readNeighbourTable(family)
		x.Failed("read the neighbour tables", err)
		if !found {
			continue
		}
		f, tooSmall := t.judge(countAddresses(x.Containers, family))
		if !tooSmall {
			continue
		}
		// The kernel shows the limits only in the machine's first network namespace.
		_, err = sysctl.Key("net/ipv4/neigh/default/gc_thresh3").Get()
		if err != nil {
			f.Fix = survey.OutsideContainer + f.Fix
		}
		x.Report(f)
	}
}

func countAddresses(containers []survey.Container, family model.Family) (count int) {
	for _, c := range containers {
		for _, addr := range c.Addrs {
			if model.FamilyOf(addr) == family {
				count++
			}
		}
	}
	return count
}

// judge returns what is wrong with the table's size. It takes the number of addresses that running containers
// have in the table's family.
func (t neighbourTable) judge(addresses int) (f survey.Finding, tooSmall bool) {
	nearLimit := func(entries int) bool { return entries*10 >= t.limit*9 }
	expected := addresses * entriesPerAddress
	// After a burst the kernel evicts down to the soft limit, which is half by default.
	// The count of overflows is never reset, so it means nothing in a table with more room.
	mayOverflowAgain := t.overflows > 0 && t.entries*3 >= t.limit

	name, prefix := "IPv4", "net.ipv4.neigh.default."
	if t.family == model.IPv6 {
		name, prefix = "IPv6", "net.ipv6.neigh.default."
	}
	f = survey.Finding{Severity: survey.Warning, Code: survey.NeighboursFull}
	var state string
	switch {
	case t.entries >= t.limit && t.overflows > 0:
		f.Severity = survey.Error
		state = "is full, so packets for new neighbours are dropped"
	case nearLimit(t.entries):
		state = "is nearly full"
	case mayOverflowAgain:
		state = "has been full, and may fill again"
	case nearLimit(expected):
		state = "will fill once the containers are all in use"
	default:
		return survey.Finding{}, false
	}
	f.Cause = fmt.Sprintf("the %s neighbour table, which all of the machine's namespaces share, %s", name, state)
	f.Details = []string{fmt.Sprintf("it has %d entries, and %sgc_thresh3 is %d", t.entries, prefix, t.limit)}
	if t.overflows > 0 {
		f.Details = append(f.Details, fmt.Sprintf("overflows since boot: %d", t.overflows))
	}
	if expected > t.entries {
		f.Details = append(f.Details, fmt.Sprintf("the running containers need at least %d entries", expected))
	}

	const growth = 8
	limit := growth * max(t.limit, t.entries, expected)
	softLimit := max(limit/2, t.softLimit)
	f.Fix = survey.SetSysctls(fmt.Sprintf("%sgc_thresh3=%d", prefix, limit), fmt.Sprintf("%sgc_thresh2=%d", prefix, softLimit))
	return f, true
}
