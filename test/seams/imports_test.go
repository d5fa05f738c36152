package seams

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const internal = "nomad-bridge-cni/internal/"

func TestPluginWithNoFeatureLinksNone(t *testing.T) {
	const featureless, whole = "./featureless", "../../cmd/nomad-bridge-cni"
	if got := linked(t, featureless, "feature/"); len(got) > 0 {
		t.Errorf("the plugin with no feature links %v", got)
	}
	if len(linked(t, featureless, "core/")) == 0 || len(linked(t, whole, "feature/")) == 0 {
		t.Error("the lists of packages lack the core, or the real plugin's features")
	}
}

// linked returns the packages that a program links from one folder of internal/.
func linked(t *testing.T, program, folder string) []string {
	t.Helper()
	// Through sudo there may be no other modules at hand. None of them imports ours.
	list := exec.CommandContext(t.Context(), "go", "list", "-e", "-deps", "-buildvcs=false", program)
	list.Env = append(os.Environ(), "GOPROXY=off")
	list.Stderr = t.Output()
	out, err := list.Output()
	if err != nil {
		t.Fatalf("%s: %v", list, err)
	}
	return slices.DeleteFunc(strings.Fields(string(out)), func(path string) bool { return !strings.HasPrefix(path, internal+folder) })
}
