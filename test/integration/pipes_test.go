package integration

import (
	"path/filepath"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// A program that ends without reading its input, as plugins do for VERSION, breaks
// the pipe that we write to. That is no reason to end the call.
func TestDelegateThatDoesNotReadItsInput(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Write(filepath.Join(h.Path[0], "deaf"), "#!/bin/sh\nexec <&-\nsleep 0.2\necho '{\"cniVersion\": \"1.0.0\"}'\n", 0o755)
		moreThanAPipeHolds := strings.Repeat("x", 128<<10)
		n := h.Network("apps", delegates(bridge("br0", "10.1.0.0/24"), `{"type": "deaf", "padding": "`+moreThanAPipeHolds+`"}`, portmap))
		answers(h, 8080, n.Add(h.Container("web", 8080)))
	})
}
