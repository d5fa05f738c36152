package doctor

import (
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

const otherMarkBit = `give that rule another bit, ` +
	`or set "markMasqBit" on every portmap entry to one that is free and restart the allocations`

// checkHairpin finds what other rules make of the mark on clients in the port's own subnet.
func (w portWay) checkHairpin() {
	mark := hairpinMark(w.c, w.port)
	if mark == 0 {
		return
	}
	w.clients = "from the containers' own subnet"
	p, early, late := w.send(w.link, w.port.To.Addr(), mark)
	w.checkMasquerading(p, mark)
	stops := slices.Concat(early, late)
	if len(stops) == 0 {
		return
	}
	_, early, late = w.send(w.link, w.port.To.Addr(), 0)
	if len(early)+len(late) == 0 {
		w.reportDropOfMark(stops[0], mark)
	}
}

// checkMasquerading finds a rule that clears the port mappings' mark. p is about to leave the host,
// and is from a client whom the container can answer only if it is masqueraded. Losing the mark
// does no harm where another rule masquerades it all the same.
func (w portWay) checkMasquerading(p trace.Packet, mark uint32) {
	p, outcome := w.fw.Masquerade(p)
	if outcome == trace.Masqueraded || !p.LostPortMark() {
		return
	}
	cause := fmt.Sprintf("%s clears the mark %#x, "+
		"without which these clients of mapped ports are not masqueraded, and get no answer", p.ClearedBy, mark)
	fix := fmt.Sprintf("make that rule keep the bit: in iptables with the mask %#x, in nft with `meta mark set meta mark & %#x | VALUE`; "+
		`or set "backend": "nftables", which needs no mark, and restart the allocations`, ^mark, mark)
	w.found(survey.ErrorIf(outcome == trace.NotMasqueraded), survey.MarkConflict, cause, fix)
}

// reportDropOfMark reports a stop that the same packet would pass without the mark.
func (w portWay) reportDropOfMark(stop trace.Stop, mark uint32) {
	culprit, _ := survey.BlameRule(stop)
	cause := fmt.Sprintf("%s drops packets with the mark %#x, which the port mappings put on these clients", culprit, mark)
	w.found(survey.ErrorIf(!stop.Doubtful()), survey.MarkConflict, cause, otherMarkBit)
}

// markBit returns the mark by which the port rules of iptables ask for masquerading.
func markBit(c survey.Container) uint32 {
	if c.Record != nil && len(c.Record.Network.Chains) > 0 {
		return 1 << c.Record.Network.Chains[0].MarkBit
	}
	return 1 << portmap.DefaultMarkBit
}

// hairpinMark returns what a port's clients on localhost and in its subnet are marked
// with, or 0.
func hairpinMark(c survey.Container, p survey.Port) uint32 {
	if p.Backend != model.IPTables || (c.Record != nil && c.Record.Ports.SNAT == portmap.SNATNone) {
		return 0
	}
	return markBit(c)
}
