package integration

import (
	"fmt"
	"os"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// A test that takes a snapshot after Die relies on this.
func TestDeadContainersLinksAreGoneAtOnce(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		together(h, 16, func(i int) error {
			c := h.Container(fmt.Sprint("c", i))
			h.Sh("ip link add " + c.ID + " up type veth peer name eth0 netns " + c.ID)
			c.Die()
			if _, err := os.Stat("/sys/class/net/" + c.ID); err == nil {
				return fmt.Errorf("%s still has its veth", c.ID)
			}
			return nil
		})
	})
}
