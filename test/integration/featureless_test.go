package integration

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// useFeatureless puts the plugin that lists no feature in the place of the real one, in this sandbox.
func useFeatureless(h *lab.Host) {
	h.T.Helper()
	featureless := filepath.Join(lab.Root(), "build", "featureless")
	if _, err := os.Stat(featureless); err != nil {
		h.T.Fatalf("%v; run `make featureless`", err)
	}
	h.Must(syscall.Mount(featureless, lab.Binary(), "", syscall.MS_BIND, ""))
}

func TestPluginWithNoFeature(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		contains(h, operate(h, "--help"), "policy", "drop-in")
		useFeatureless(h)
		lacks(h, operate(h, "--help"), "policy", "drop-in")

		routingLAN(h)
		n := h.Network("apps", lab.DebugKeys)
		clean := h.Baseline(n)
		web := h.Container("web", 8080)
		h.TakesFastPath("an ADD", func() { n.Add(web) })
		n.Check(web)
		answers(h, 8080, web)
		web.Reaches(lab.LANV4, lab.Port, "lan")
		h.LAN.Misses(web.IP(), lab.Port)
		healthy(h)
		n.Del(web)
		h.LAN.Misses(lab.HostV4, 8080)
		h.Unchanged(clean)

		// With a mere warning, a network that names a policy would run open.
		h.WritePolicy(dbPolicy("api"))
		for key, member := range map[string]string{
			"policyFile": lab.PolicyKey,
			"cluster":    `"cluster": {"ranges": [{"subnet": "10.64.0.0/12", "nodePrefix": 24}]}`,
		} {
			h.Refused(h.Network("apps", member).TryAdd(web.As("prod/db")), codeConfig, key, "built without")
			tryOperate(h, "doctor", "--nomad-config", "/run/nomad.d").exits(1, key, "built without")
		}
		bare(h, web)
		h.Unchanged(clean)
	})
}
