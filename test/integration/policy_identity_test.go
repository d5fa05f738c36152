package integration

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// lacking leaves a key out of a container's CNI_ARGS, as Nomad does if its value has a semicolon.
func lacking(key string, c *lab.Container) *lab.Container {
	c.Args = slices.DeleteFunc(c.Args, func(pair [2]string) bool { return pair[0] == key })
	return c
}

func TestAJobWithoutANameStaysInItsNamespace(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.WritePolicy(`{"version": 1, "isolateNamespaces": true, "unidentified": "allow", "rules": [
			{"select": {"namespace": "one", "job": "shared"}, "ingress": [{"from": [{"namespace": "two"}]}]},
			{"name": "builds", "select": {"namespace": "ci", "job": "build*"}, "egress": []},
			{"name": "workers", "select": {"namespace": "ci", "job": "test", "group": "worker*"}, "egress": []}]}`)
		n := h.Network("apps", lab.PolicyKey, `"builtin": true`)
		private, shared := n.Add(h.Container("private").As("one/private")), n.Add(h.Container("shared").As("one/shared"))
		friend := n.Add(h.Container("friend").As("two/friend"))
		odd := n.Add(lacking("NOMAD_JOB_ID", h.Container("odd").As("two/a;b")))
		odd.Reaches(friend.IP(), lab.Port, "friend")
		odd.Reaches(shared.IP(), lab.Port, "shared")
		odd.Misses(private.IP(), lab.Port)
		contains(h, operate(h, "policy", "explain", "odd", "one/private", "80/tcp"), "denied: two/(unnamed)/main", "isolateNamespaces")
		contains(h, operate(h, "list", "--prometheus"), `nomad_namespace="two",nomad_job="",container="odd"`,
			`job_attachments{network="apps",nomad_namespace="two",nomad_job=""} 1`)

		// The missing name is refused only where it could decide whether a rule limits the container.
		h.Refused(n.TryAdd(lacking("NOMAD_JOB_ID", h.Container("build").As("ci/build;1"))), codeEnvironment, `rule "builds"`, "semicolon")
		h.Refused(n.TryAdd(lacking("NOMAD_GROUP_NAME", h.Container("test").As("ci/test"))), codeEnvironment, `rule "workers"`)
		n.Add(lacking("NOMAD_GROUP_NAME", h.Container("lint").As("ci/lint")))
	})
}

func TestPolicyCommandsGiveNoAllClearWithNothingToLookAt(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.WritePolicy(`{"version": 1, "isolateNamespaces": true}`)
		n := h.Network("apps", `"builtin": true`)
		for _, args := range [][]string{{"apply", "--dry-run"}, {"apply", "--dry-run", "--file", lab.PolicyFile}, {"graph", "--file", lab.PolicyFile}} {
			tryOperate(h, append([]string{"policy"}, args...)...).exits(1, "no container has been on a network of this machine")
		}
		n.Add(h.Container("db").As("prod/db"))
		tryOperate(h, "policy", "apply", "--dry-run").exits(1, "there is no policy to compare")
		tryOperate(h, "policy", "graph").exits(2, "no policy is in force")
	})
}

func TestEveryCommandWarnsOfASelectorThatMatchesNothing(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.WritePolicy(`{"version": 1, "rules": [{"select": {"namespace": "prod", "job": "db"},
			"ingress": [{"from": [{"namespace": "prod", "job": "apu"}]}]}]}`)
		n := h.Network("apps", lab.PolicyKey, `"builtin": true`)
		n.Add(h.Container("db").As("prod/db"))
		// A container on another network is not one that the selector could admit.
		h.Network("plain", `"bridge": "br7", "subnets": ["10.7.0.0/24"]`, `"builtin": true`).Add(h.Container("apu").As("prod/apu"))
		const message = `nothing running on this node matches namespace "prod", job "apu"`
		for _, args := range [][]string{
			{"check", lab.PolicyFile}, {"apply"}, {"apply", "--dry-run"}, {"apply", "--dry-run", "--file", lab.PolicyFile},
			{"explain", "host", "prod/db", "80"}, {"graph"}, {"drops"},
		} {
			args = append([]string{"policy"}, args...)
			tryOperate(h, args...).exits(0, lab.PolicyFile+":2:26: warning: "+message)
			var printed struct{ Warnings []struct{ Message string } }
			h.Must(json.Unmarshal([]byte(operate(h, append(args, "--json")...)), &printed))
			equal(h, fmt.Sprint("the warnings of ", args), fmt.Sprint(printed.Warnings), "[{"+message+"}]")
		}
		lacks(h, operate(h, "policy", "graph"), "warning")
		d := examine(h)
		d.only("warning", "policy-unmatched", "line 2", "apu")
		d.has("warning", "policy-unchecked", "data_dir", "read-job")

		n.Add(h.Container("late").As("prod/apu"))
		equal(h, "the warnings", tryOperate(h, "policy", "graph").stderr, "")
	})
}
