package mesh

import (
	"encoding/json"
	"flag"
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

var releasedCluster = flag.String("released-cluster", "", "name of the testdata directories in which TestWriteReleasedCluster writes, such as 1.1.0")

// TestWriteReleasedCluster has three nodes of the release form a cluster network. It keeps
// the variables as fixtures of internal/cluster, and the files of one node as fixtures of
// internal/ledger. It is run by `make released-cluster`, and leaves existing fixtures alone.
// Without the flag it only proves, with one scenario, that it works.
func TestWriteReleasedCluster(t *testing.T) {
	lab.Parallel(t)
	scenarios := []string{"cluster-policy"}
	if *releasedCluster != "" {
		scenarios = append(scenarios, "cluster")
	}
	for _, scenario := range scenarios {
		t.Run(scenario, func(t *testing.T) {
			run(t, lab.NFTables, func(f *fixture) { f.writeReleasedCluster(scenario) })
		})
	}
}

func (f *fixture) writeReleasedCluster(scenario string) {
	packages := "/run/lab/fixtures"
	if *releasedCluster != "" {
		packages = filepath.Join(lab.Root(), "internal")
	}
	variablesFile := filepath.Join(packages, "feature", "cluster", "registry", "testdata", *releasedCluster, scenario+".json")
	runDir := filepath.Join(packages, "host", "ledger", "testdata", *releasedCluster, "run", scenario)
	varLibDir := filepath.Join(packages, "host", "ledger", "testdata", *releasedCluster, "var-lib", scenario)
	for _, path := range []string{variablesFile, runDir, varLibDir} {
		if _, err := os.Stat(path); err == nil {
			f.T.Skipf("%s exists", path)
		}
	}

	underPolicy := scenario == "cluster-policy"
	keys := []string{clusterKey(dualStack)}
	if underPolicy {
		f.put(policyVariable, map[string]string{"policy": `{"version": 1, "isolateNamespaces": true, "unidentified": "allow"}`})
		keys = []string{clusterKey(dualStack, sharedByVar), ownFileKey}
	}
	network := f.Network(name, keys...)
	a, b, gone := f.node("a", site.East, 1), f.node("b", site.West, 2), f.node("gone", site.East, 3)
	// They join one after the other, so that they get the subnets in this order.
	for _, n := range []*site.Node{a, b, gone} {
		n.InstallRelease()
		site.Join(name, n)
	}
	site.Converge(name, a, b, gone)
	gone.KillAgent()
	gone.Run(site.Agent, "release", "gone")
	f.awaitNoRoute(a, gone.V4())

	web := a.Add(network, a.Container("web", 8080).As("prod/web"))
	b.Add(network, b.Container("db-1").As("prod/db"))
	b.Add(network, b.Container("db-2").As("prod/db"))
	last := b.Add(network, b.Container("unidentified"))
	if underPolicy {
		f.awaitKnown(web, b)
		f.awaitKnown(last, a)
	}
	a.Nodes("--ask") // a roll call has variables of its own
	a.StopAgent()
	b.StopAgent()

	variables := f.variablesAsJSON()
	contains(f.T, variables, "/settings", "/nodes/", "/bells/call", "/answers/", `\"released\":true`)
	f.KeepFixture(a.Path(lab.StateDir), runDir)
	f.KeepFixture(a.Path("/var/lib/nomad-bridge-cni/cluster"), filepath.Join(varLibDir, "cluster"))
	if !f.T.Failed() {
		f.Write(variablesFile, variables+"\n", 0o644)
	}
}

// variablesAsJSON returns an object of every variable's items and index, by path.
func (f *fixture) variablesAsJSON() string {
	type variable struct {
		Items api.VariableItems
		Index uint64
	}
	list, _, err := f.server.API.Variables().List(nil)
	f.Must(err)
	all := map[string]variable{}
	for _, listed := range list {
		v, _, err := f.server.API.Variables().Read(listed.Path, nil)
		f.Must(err)
		all[v.Path] = variable{v.Items, v.ModifyIndex}
	}
	data, err := json.MarshalIndent(all, "", "  ")
	f.Must(err)
	return string(data)
}
