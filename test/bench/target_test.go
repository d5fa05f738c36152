package bench

import (
	"fmt"
	"testing"
)

// cell names a figure.
type cell struct {
	contender contender
	row       row
}

// bound says on which side of its limit a target is met.
type bound string

const (
	atLeast bound = "at least"
	atMost  bound = "at most"
	under   bound = "under"
)

// target limits the ratio of two figures of one run, or one figure if per is zero.
type target struct {
	text    string
	of, per cell
	bound   bound
	limit   float64
}

func faster(us, peer contender, r row, factor float64) target {
	return target{fmt.Sprintf("%s: %s, speed-up over %s", us, r.label(), peer), cell{peer, r}, cell{us, r}, atLeast, factor}
}

func flat(large, small row, baseline string, factor float64) target {
	return target{fmt.Sprintf("nftables: %s, time over that %s", large.label(), baseline), cell{nftables, large}, cell{nftables, small}, atMost, factor}
}

func nearFloor(us contender, r row, factor float64) target {
	return target{fmt.Sprintf("%s: %s, time over the floor's", us, r.label()), cell{us, r}, cell{floor, r}, atMost, factor}
}

func small(us contender, megabytes float64) target {
	r := row{memory, fullHost}
	return target{text: fmt.Sprintf("%s: %s", us, r.label()), of: cell{us, r}, bound: under, limit: megabytes}
}

var targets = []target{
	faster(nftables, stock, row{addRunning, 0}, 8),
	faster(nftables, netavark, row{addRunning, 0}, 2),
	faster(nftables, stock, row{addRunning, busyHost}, 10),
	faster(nftables, netavark, row{addRunning, busyHost}, 10),
	flat(row{addRunning, busyHost}, row{addRunning, 0}, "on an empty host", 2),
	faster(nftables, stock, row{delRunning, 0}, 5),
	faster(nftables, netavark, row{delRunning, 0}, 1),
	// On an empty host, netavark also removes its bridge.
	faster(nftables, netavark, row{delRunning, busyHost}, 1),
	flat(row{addPorts, manyPorts}, row{addPorts, 1}, "with 1 port", 3),
	flat(row{delPorts, manyPorts}, row{delPorts, 1}, "with 1 port", 3),
	faster(iptables, stock, row{addRunning, 0}, 1.3),
	faster(iptables, stock, row{delRunning, 0}, 1.3),
	faster(iptables, stock, row{addRunning, busyHost}, 1.3),
	faster(iptables, stock, row{delRunning, busyHost}, 1.3),
	faster(iptables, stock, row{burst, burstSize}, 1),
	small(nftables, 25),
	small(iptables, 25),
	nearFloor(builtinNFTables, row{addBare, 0}, 1.5),
	nearFloor(builtinNFTables, row{addRunning, 0}, 1.8),
	nearFloor(routed, row{addBare, 0}, 1.5),
	nearFloor(routed, row{addRunning, 0}, 1.8),
	nearFloor(routed, row{addBare, busyHost}, 1.5),
	nearFloor(routed, row{addRunning, busyHost}, 1.8),
	nearFloor(builtinNFTables, row{delRunning, 0}, 2),
	nearFloor(builtinNFTables, row{delRunning, busyHost}, 2),
	nearFloor(builtinNFTables, row{delRunning, fullHost}, 2),
	faster(builtinNFTables, netavark, row{addRunning, 0}, 4),
	faster(builtinNFTables, netavark, row{addFlows, manyFlows}, 1),
	faster(builtinIPTables, stock, row{addRunning, 0}, 6),
	faster(builtinIPTables, stock, row{delRunning, 0}, 6),
	faster(builtinIPTables, stock, row{addRunning, busyHost}, 6),
	faster(builtinIPTables, stock, row{delRunning, busyHost}, 6),
	small(builtinNFTables, 15),
	small(builtinIPTables, 15),
}

// judge returns the goal, the measurement and the verdict.
func (t target) judge(all results) []string {
	of, found := all.find(t.of.contender, t.of.row)
	per, unit := figure{Samples: []float64{1}}, " "+t.of.row.unit()
	if t.per != (cell{}) {
		var both bool
		per, both = all.find(t.per.contender, t.per.row)
		found, unit = found && both, "x"
	}
	goal := fmt.Sprintf("%s %g%s", t.bound, t.limit, unit)
	if !found {
		return []string{goal, absent, "not measured"}
	}
	value, verdict := of.value()/per.value(), "**missed**"
	if map[bound]bool{atLeast: value >= t.limit, atMost: value <= t.limit, under: value < t.limit}[t.bound] {
		verdict = "met"
	}
	return []string{goal, rounded(value) + unit, verdict}
}

func TestVerdicts(t *testing.T) {
	empty, busy := row{addRunning, 0}, row{addRunning, busyHost}
	all := results{
		{Contender: stock, Row: empty, Samples: []float64{900, 160, 100}},
		{Contender: nftables, Row: empty, Samples: []float64{30}},
		{Contender: nftables, Row: busy, Samples: []float64{50}},
		{Contender: nftables, Row: row{memory, fullHost}, Samples: []float64{10, 25, 10}},
	}.pool(results{{Contender: nftables, Row: empty, Samples: []float64{10}}})
	for want, target := range map[string]target{
		"[at least 8x 8.00x met]":          faster(nftables, stock, empty, 8),
		"[at least 9x 8.00x **missed**]":   faster(nftables, stock, empty, 9),
		"[at least 2x - not measured]":     faster(nftables, netavark, empty, 2),
		"[at least 1x - not measured]":     faster(iptables, stock, empty, 1),
		"[at most 3x 2.50x met]":           flat(busy, empty, "", 3),
		"[at most 2x 2.50x **missed**]":    flat(busy, empty, "", 2),
		"[under 25 MB 25.0 MB **missed**]": small(nftables, 25),
		"[under 26 MB 25.0 MB met]":        small(nftables, 26),
	} {
		if got := fmt.Sprint(target.judge(all)); got != want {
			t.Errorf("%s: got %s, want %s", target.text, got, want)
		}
	}
}
