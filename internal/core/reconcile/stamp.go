package reconcile

import (
	"context"
	"fmt"
	"maps"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// stamp identifies a state of the whole ruleset, other programs' rules included.
type stamp struct {
	valid bool
	// generation counts nftables transactions, those of iptables-nft included.
	generation uint32
	iptables   uint64
}

const stampFormat = "%d-%d-%x"

// String is empty for a stamp that is not valid.
func (s stamp) String() string {
	if !s.valid {
		return ""
	}
	return fmt.Sprintf(stampFormat, rtnl.HostInode(), s.generation, s.iptables)
}

// after returns the stamp that so many further transactions lead to.
func (s stamp) after(commits uint32) stamp {
	s.generation += commits
	return s
}

func (h *Host) readStamp(ctx context.Context) stamp {
	generation, err := h.nft.Generation()
	tables, tablesErr := h.stamper.Stamp(ctx)
	return stamp{(err == nil || nft.Absent(err)) && tablesErr == nil, generation, tables}
}

// begin finds out cheaply whether anything has changed since the digest was written.
func (h *Host) begin(ctx context.Context, edit Edit) *tx {
	t := &tx{Host: h, Edit: edit, digest: h.Store.Digest()}
	if t.digest == nil {
		return t
	}
	t.stamp = h.readStamp(ctx)
	t.linksHold = maps.Equal(t.digest.Indexes, linkIndexes(t.digest.Links))
	if t.linksHold {
		report := hostnet.Diff(t.digest.Links)
		t.linksHold = len(report.Drift)+len(report.Errs) == 0
	}
	return t
}

// rulesHold reports whether the rules are as the digest has them, given that stock
// portmap has made so many transactions since this process last saw to that.
func (t *tx) rulesHold(stockCommits uint32) bool {
	then := t.stamp
	if stockCommits > 0 {
		then = t.lastStamp
	}
	return t.digest != nil && then.valid && t.digest.Stamp == then.String() && t.stamp == then.after(stockCommits)
}

func linkNames(links model.Links) (names []string) {
	for _, bridge := range links.Bridges {
		names = append(names, bridge.Name)
	}
	for _, link := range links.HostLinks {
		names = append(names, link.Name)
	}
	return append(names, links.Carriers...)
}

func linkIndexes(links model.Links) map[string]int {
	indexes := map[string]int{}
	for _, name := range linkNames(links) {
		if link, _ := rtnl.Host.LinkNamed(name); link != nil {
			indexes[name] = link.Index
		}
	}
	return indexes
}
