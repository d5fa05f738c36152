package integration

import (
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

func TestJobWithManyPortsLeavesTheOthersHistory(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		n := h.Network("apps", builtin)
		shop := h.Container("shop", 8080)
		shop.Args = lab.JobArgs("prod", "shop", "main")
		n.Del(n.Add(shop))

		// Each line of this container takes half a megabyte, so its starts fill all three files.
		var ports []int
		for i := range 4096 {
			ports = append(ports, 10000+7*i)
		}
		const starts = 32
		media := h.Container("media", ports...)
		firstStart := n.Add(media)
		duringFirstStart := time.Now().Format(time.RFC3339Nano)
		n.Del(firstStart)
		for range starts - 1 {
			n.Del(n.Add(media))
		}

		holders, events := historyOf(h, "--port", "8080")
		equal(h, "the quiet job", holders+": "+events, "shop DEL: ADD shop, DEL shop")
		holders, _ = historyOf(h, "--port", "16993")
		if found := strings.Count(holders, "media DEL"); found < 16 || found >= starts {
			h.T.Errorf("found %d of the big job's %d starts, want its latest only", found, starts)
		}
		tryOperate(h, "history", "--port", "16993", "--at", duringFirstStart).exits(0, "complete only since")
	})
}
