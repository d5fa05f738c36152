package integration

import (
	"testing"

	"nomad-bridge-cni/test/lab"
)

func withMAC(c *lab.Container) *lab.Container {
	c.Args = append(c.Args, [2]string{"MAC", "02:00:00:00:00:0a"})
	return c
}

// Neither container has the MAC when its ADD begins, so only the guard at the end can tell.
func TestParallelAddsDoNotShareAMAC(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.WritePolicy(dbPolicy("api"))
		n := h.Network("apps", lab.PolicyKey)
		// A sample of the ledger has this record, and so need not have the winner's.
		db := n.Add(h.Container("db").As("prod/db"))
		clean := h.Snapshot()
		winner := withMAC(h.Container("winner").As("prod/api"))
		loser := withMAC(h.Container("loser").As("prod/api"))

		gate := gated(h, "bridge", loser, "hold; real")
		add := inBackground(h, n.Call("ADD", loser).Cmd())
		if !add.runUntil(gate.reached) {
			h.T.Fatalf("the first ADD has ended early: %s", &add.stdout)
		}
		n.Add(winner)
		gate.open()
		equal(h, "the exit status of the ADD that ends later", add.status("that ADD"), 1)
		contains(h, add.stdout.String(), "MAC 02:00:00:00:00:0a belongs to", "winner")

		bare(h, loser)
		nothingToRepair(h, "after the refusal")
		// The bridge may have learnt the MAC on the loser's port, and learns it anew from this packet.
		winner.Reaches(db.IP(), lab.Port, "db")
		n.Del(winner)
		h.Unchanged(clean)
	})
}

// Containers on different bridges may have one MAC, which is then one element with two owners.
func TestDelLeavesWhatAnotherContainerShares(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		lab.UnderInit()
		h.WritePolicy(dbPolicy("api"))
		one := h.Network("one", builtin, lab.PolicyKey, delegates(bridge("br1", "10.1.0.0/24")))
		two := h.Network("two", builtin, lab.PolicyKey, delegates(bridge("br2", "10.2.0.0/24")))
		// A sample of the ledger has these records, and so need not have the other owner's.
		neighbour := one.Add(h.Container("neighbour1").As("prod/api"))
		two.Add(h.Container("neighbour2").As("prod/api"))
		clean := h.Snapshot()

		stays := one.Add(withMAC(h.Container("stays").As("prod/db")))
		leaves := two.Add(withMAC(h.Container("leaves").As("prod/db")))
		two.Del(leaves)
		nothingToRepair(h, "after the DEL of one owner")
		neighbour.Reaches(stays.IP(), lab.Port, "stays")

		one.Del(stays)
		h.Unchanged(clean)
	})
}

// If the sample has all owners of an element, the fast path hands it from one to the next. It must
// take them in the order in which a full comparison does.
func TestFastPathHandsOnASharedElement(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		lab.UnderInit()
		h.WritePolicy(dbPolicy("api"))
		one := h.Network("one", builtin, lab.PolicyKey, lab.DebugKeys, delegates(bridge("br1", "10.1.0.0/24")))
		two := h.Network("two", builtin, lab.PolicyKey, lab.DebugKeys, delegates(bridge("br2", "10.2.0.0/24")))
		two.Del(two.Add(h.Container("first").As("prod/api")))
		one.Add(withMAC(h.Container("older").As("prod/db")))

		newer := withMAC(h.Container("newer").As("prod/db"))
		h.TakesFastPath("the ADD of another owner", func() { two.Add(newer) })
		nothingToRepair(h, "after its ADD")
		h.TakesFastPath("the DEL of that owner", func() { two.Del(newer) })
		nothingToRepair(h, "after its DEL")
	})
}
