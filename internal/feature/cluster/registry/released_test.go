package registry

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"testing"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/nomadtest"
)

// releasedCluster returns a store with the variables that release 1.1.0 wrote to a Nomad
// server, and a directory that has read them with the settings of that cluster.
func releasedCluster(t *testing.T, fixture string) (*Directory, *nomadtest.Memory) {
	t.Helper()
	data, err := os.ReadFile("testdata/1.1.0/" + fixture + ".json")
	must(t, err)
	var variables map[string]nomad.Variable
	must(t, json.Unmarshal(data, &variables))
	store := nomadtest.NewMemory()
	for path, v := range variables {
		store.Versions[path] = []nomad.Variable{v}
		store.Index = max(store.Index, v.Index)
	}
	settings := topology.Cluster{
		Ranges: []topology.Range{
			{Subnet: netip.MustParsePrefix("10.64.0.0/12"), NodePrefix: 24},
			{Subnet: netip.MustParsePrefix("fd64::/48"), NodePrefix: 64},
		},
		Tunnel: topology.TunnelAuto, VNI: 14722983, Port: 4789,
	}
	d := Open(registry(store, settings, 1), nil)
	must(t, d.Refresh(t.Context()))
	return d, store
}

func TestReleasedVariablesAreReadWhole(t *testing.T) {
	const (
		a = " a [10.64.0.0/24 fd64::/64] [192.0.2.1/24 2001:db8:1::1/64] 1500"
		b = " b [10.64.1.0/24 fd64:0:0:1::/64] [198.51.100.2/24 2001:db8:2::2/64] 1500"
	)
	for fixture, want := range map[string][]string{
		"cluster": {"21258b7abafd3b11c4b8d491670a817b" + a, "a0ef1b5dce4be857bb8d52f77b66b1e1" + b},
		"cluster-policy": {
			"514b04d0f02c7cc7c3c50ecc40cf279f" + a,
			"[10.64.0.2 fd64::2] prod/web/main",
			"c93662db10ef78c8477083435691ca55" + b,
			"[10.64.1.2 fd64:0:0:1::2 10.64.1.3 fd64:0:0:1::3] prod/db/main",
			"[10.64.1.4 fd64:0:0:1::4] //",
		},
	} {
		d, _ := releasedCluster(t, fixture)
		if agreed, err := d.Agreed(t.Context()); err != nil || agreed == nil || !agreed.Equal(d.Cluster) {
			t.Errorf("%s: the settings are %+v: %v", fixture, agreed, err)
		}
		var got []string
		for _, n := range d.Nodes() {
			got = append(got, fmt.Sprintf("%s %s %v %v %d", n.ID, n.Name, n.Subnets, n.Addrs, n.MTU))
			for _, c := range d.Lists[d.NodePath(n.Subnets[0])].Containers {
				got = append(got, fmt.Sprintf("%v %s/%s/%s", c.Addrs, c.Job.Namespace, c.Job.ID, c.Job.Group))
			}
		}
		if !slices.Equal(got, want) || len(d.Problems()) > 0 {
			t.Errorf("%s: %v\n got %q\nwant %q", fixture, d.Problems(), got, want)
		}
	}
}

// Nodes are upgraded one by one, so the release goes on reading what this code writes, and
// waits on the same markers.
func TestReleasedNodesAreRewrittenUnchanged(t *testing.T) {
	for _, fixture := range []string{"cluster", "cluster-policy"} {
		d, store := releasedCluster(t, fixture)
		nodes := d.Nodes()
		if len(nodes) != 2 {
			t.Fatalf("%s: got the nodes %v", fixture, nodes)
		}
		for i, paths := range []struct{ node, marker string }{
			{"nomad-bridge-cni/mesh/nodes/00/10-64-0-0", "nomad-bridge-cni/mesh/bells/00"},
			{"nomad-bridge-cni/mesh/nodes/01/10-64-1-0", "nomad-bridge-cni/mesh/bells/01"},
		} {
			before := store.Latest(paths.node)
			hold(t, d, nodes[i], d.Lists[paths.node].Containers)
			after := store.Latest(paths.node)
			// The release passes over keys that it does not know.
			data := regexp.MustCompile(`,"(sequence|claimed|replaced)":\d+`).ReplaceAllString(after.Items["data"], "")
			if after.Index == before.Index || after.Items["version"] != before.Items["version"] || data != before.Items["data"] {
				t.Errorf("%s: %s:\n got %v\nwant %v", fixture, paths.node, after, before)
			}
			if store.Latest(paths.marker).Index < after.Index {
				t.Errorf("%s: %s has not changed", fixture, paths.marker)
			}
		}
	}
}

// The third node has been released. It may still be running, so its subnets come last.
func TestReleasedClaimsDecideNewOnes(t *testing.T) {
	d, _ := releasedCluster(t, "cluster")
	d.Ranges[0].Subnet = netip.MustParsePrefix("10.64.0.0/22")
	if got := fmt.Sprint(hold(t, d, newNode(8), nil).Subnets); got != "[10.64.3.0/24 fd64:0:0:3::/64]" {
		t.Errorf("a new node got %s", got)
	}
}

func TestReleasedRollCallIsAnswered(t *testing.T) {
	d, store := releasedCluster(t, "cluster")
	subnet := netip.MustParsePrefix("10.64.1.0/24")
	if called, err := d.Called(t.Context(), subnet); !called {
		t.Fatalf("the call has not been heard: %v", err)
	}
	before := store.Index
	must(t, d.Answer(t.Context(), subnet))
	if answer := store.Latest("nomad-bridge-cni/mesh/answers/10-64-1-0"); answer.Index <= before {
		t.Errorf("the answer is still %v", answer)
	}
}
