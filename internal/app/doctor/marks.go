package doctor

import (
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/trace"
)

const otherMarkBit = `give that rule another bit, or set "markMasqBit" on every portmap entry to one that is free and restart the allocations`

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

// checkMasquerading takes a packet that is about to leave, from a client whom the container
// can answer only if it is masqueraded. Losing the mark does no harm where another rule
// masquerades it all the same.
func (w portWay) checkMasquerading(p trace.Packet, mark uint32) {
	p, outcome := w.fw.Masquerade(p)
	if outcome == trace.Masqueraded || !p.LostPortMark() {
		return
	}
	cause := fmt.Sprintf("%s clears the mark %#x, without which these clients of mapped ports are not masqueraded, and get no answer", p.ClearedBy, mark)
	fix := fmt.Sprintf("make that rule keep the bit: in iptables with the mask %#x, in nft with `meta mark set meta mark & %#x | VALUE`; "+
		`or set "backend": "nftables", which needs no mark, and restart the allocations`, ^mark, mark)
	w.found(survey.ErrorIf(outcome == trace.NotMasqueraded), survey.MarkConflict, cause, fix)
}

// reportDropOfMark takes a stop that the same packet would pass without the mark.
func (w portWay) reportDropOfMark(stop trace.Stop, mark uint32) {
	culprit, _ := survey.BlameRule(stop)
	cause := fmt.Sprintf("%s drops packets with the mark %#x, which the port mappings put on these clients", culprit, mark)
	w.found(survey.ErrorIf(!stop.Doubtful()), survey.MarkConflict, cause, otherMarkBit)
}
