package registry

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/nomadtest"
)

var large = topology.Cluster{Ranges: []topology.Range{{Subnet: netip.MustParsePrefix("10.0.0.0/8"), NodePrefix: 20}}}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func hold(t *testing.T, d *Directory, n topology.Node, jobs []model.Container) topology.Node {
	t.Helper()
	held, err := d.Hold(t.Context(), n, topology.Workload{Containers: jobs})
	must(t, err)
	must(t, d.Announce(t.Context()))
	return held
}

func TestRestartReadsOnlyWhatHasChanged(t *testing.T) {
	store := nomadtest.NewMemory()
	writer := Open(registry(store, large, 1), nil)
	for i := range 50 {
		hold(t, writer, newNode(i), nil)
	}
	seen := writer.Seen()
	var known []Known
	for _, n := range writer.Nodes() {
		known = append(known, Known{Node: n, Index: seen[n.Subnets[0]]})
	}
	hold(t, writer, known[0].Node, nil)

	restarted := Open(writer.Registry, known)
	store.Requests.Store(0)
	must(t, restarted.Refresh(t.Context()))
	if store.Requests.Load() != 4 || len(restarted.Nodes()) != 50 {
		t.Errorf("a restart has taken %d requests for %d nodes", store.Requests.Load(), len(restarted.Nodes()))
	}
}

func TestReleasedSubnetsComeLast(t *testing.T) {
	d := Open(registry(nomadtest.NewMemory(), fourSlots, 1), nil)
	first, second := hold(t, d, newNode(0), nil), hold(t, d, newNode(1), nil)
	must(t, d.Release(t.Context(), second))
	must(t, d.Release(t.Context(), first))
	claim := func(i int) netip.Prefix { return hold(t, d, newNode(i), nil).Subnets[0] }
	claim(2)
	claim(3)
	if got := []netip.Prefix{claim(4), claim(5)}; got[0] != second.Subnets[0] || got[1] != first.Subnets[0] {
		t.Errorf("the last claims got %v, want %s and %s", got, second.Subnets[0], first.Subnets[0])
	}
}

func TestContainersThatDoNotFitAreLeftOut(t *testing.T) {
	for _, c := range []struct {
		jobs, nameLength int
		fit              bool
	}{{1, 20, true}, {300, 20, true}, {3000, 20, false}, {100, 1000, false}} {
		d := Open(registry(nomadtest.NewMemory(), large, 1), nil)
		n := hold(t, d, newNode(0), nil)
		var containers []model.Container
		for addr := model.GatewayOf(n.Subnets[0]).Next(); len(containers) < 2000; addr = addr.Next() {
			job := model.Job{Namespace: "prod", ID: fmt.Sprint(len(containers)%c.jobs, strings.Repeat("<", c.nameLength/5), strings.Repeat("x", c.nameLength*4/5))}
			containers = append(containers, model.Container{Addrs: []netip.Addr{addr}, Job: job})
		}
		last := containers[len(containers)-1]
		fitted, omitted := Fit(topology.Workload{Containers: containers}, []model.Container{last})
		jobs := fitted.Containers
		if _, listed := topology.JobsByAddr(jobs)[last.Addrs[0]]; !listed {
			t.Errorf("%+v: a container that was listed has given way to new ones", c)
		}
		published := 0
		for _, job := range jobs {
			published += len(job.Addrs)
		}
		if hold(t, d, n, jobs); (omitted == 0) != c.fit || published == 0 || published+omitted != len(containers) || len(d.Problems()) > 0 {
			t.Errorf("%+v: %d are published and %d left out: %v", c, published, omitted, d.Problems())
		}
	}
}

func TestWriteOfACopyIsNotOverwritten(t *testing.T) {
	store := nomadtest.NewMemory()
	original, twin := Open(registry(store, large, 1), nil), Open(registry(store, large, 2), nil)
	self := hold(t, original, newNode(0), nil)
	must(t, twin.Refresh(t.Context()))
	copied := self
	copied.Addrs = newNode(1).Addrs
	hold(t, twin, copied, nil)
	if _, err := original.Hold(t.Context(), self, topology.Workload{}); !errors.Is(err, nomad.ErrConflict) || original.Of(self.ID)[0].Addrs[0] != copied.Addrs[0] {
		t.Errorf("got %v, with the claims %v", err, original.Of(self.ID))
	}
}

func TestRestoredRecordIsIgnoredAndWrittenAgain(t *testing.T) {
	store := nomadtest.NewMemory()
	writer, reader := Open(registry(store, large, 1), nil), Open(registry(store, large, 2), nil)
	n := hold(t, writer, newNode(0), nil)
	path := writer.NodePath(n.Subnets[0])
	runs := func(job string) []model.Container {
		return []model.Container{{Addrs: []netip.Addr{model.GatewayOf(n.Subnets[0]).Next()}, Job: model.Job{Namespace: "prod", ID: job}}}
	}
	expect := func(d *Directory, when, want string) {
		t.Helper()
		must(t, d.Refresh(t.Context()))
		var jobs []string
		for _, c := range d.Lists[path].Containers {
			jobs = append(jobs, c.Job.ID)
		}
		got := strings.Join(jobs, " ")
		if got != want || len(d.Nodes()) != 1 || len(d.Problems()) > 0 {
			t.Errorf("%s: got the list %q, want %q; nodes %v, problems %v", when, got, want, d.Nodes(), d.Problems())
		}
	}

	hold(t, writer, n, runs("api"))
	snapshot := store.Latest(path)
	hold(t, writer, n, runs("web"))
	expect(reader, "before the restore", "web")
	restarted := Open(reader.Registry, []Known{{Node: n, List: reader.Lists[path]}})

	store.Versions[path] = []nomad.Variable{snapshot}
	expect(reader, "after the restore", "web")
	expect(restarted, "after the restore and a restart", "")

	// The writer has restarted too, and so knows no sequence but that of the snapshot.
	writer = Open(writer.Registry, nil)
	must(t, writer.Refresh(t.Context()))
	hold(t, writer, n, runs("db"))
	expect(reader, "after the node's next write", "db")
}

func TestAClaimThatOverlookedTheHolderGivesWay(t *testing.T) {
	for _, writesBack := range []string{"holder", "peer"} {
		old := nomadtest.NewMemory()
		holder, peer := Open(registry(old, fourSlots, 1), nil), Open(registry(old, fourSlots, 2), nil)
		first := hold(t, holder, newNode(0), nil)
		hold(t, holder, first, nil) // The new servers' first index is then another.
		must(t, holder.Refresh(t.Context()))
		must(t, peer.Refresh(t.Context()))

		rebuilt := nomadtest.NewMemory()
		holder.Store = rebuilt
		peer.Store = rebuilt
		newcomer := Open(registry(rebuilt, fourSlots, 3), nil)
		second := newNode(1)
		second.Subnets = first.Subnets
		hold(t, newcomer, second, nil)

		// A node that has only its disk to go by may be the one that is outdated.
		rebooted := Open(registry(rebuilt, fourSlots, 4), []Known{{Node: first}})
		for _, d := range []*Directory{holder, peer, newcomer, rebooted} {
			must(t, d.Refresh(t.Context()))
		}
		if got := rebooted.Nodes()[0].ID; got != second.ID {
			t.Errorf("a node that has just started takes %s for the holder", got)
		}

		if writesBack == "holder" {
			hold(t, holder, first, nil)
		} else {
			must(t, peer.WriteBack(t.Context(), first.Subnets[0], 1))
		}
		for _, d := range []*Directory{holder, peer, newcomer, rebooted} {
			must(t, d.Refresh(t.Context()))
			if got := d.Nodes()[0].ID; got != first.ID || d.ServersLackAny() {
				t.Errorf("after the %s has written: the holder is %s, and a record is lost: %v", writesBack, got, d.ServersLackAny())
			}
		}
	}
}
