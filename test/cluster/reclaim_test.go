package cluster

import (
	"errors"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
)

// TestReclaim leases addresses under the IDs of real allocations, which run on the
// host's network. So Nomad reports on them, and never sends their DEL.
func TestReclaim(t *testing.T) {
	if !agent.Isolate(t) {
		return
	}
	s := newSite(t)
	a, _ := s.machine("node-a", 11)
	b, _ := s.machine("node-b", 12)
	server := s.server(agent.Config{})
	agent.Ready(agent.StartClient(s.Host, agent.Config{HCL: agent.ACLOn}, server))
	_, err := server.API.Namespaces().Register(&api.Namespace{Name: "prod"}, nil)
	s.Must(err)
	named := agent.Job("named", "host", 1)
	named.Namespace, named.Meta = new("prod"), map[string]string{"cni_ip_name": "overridden"}
	named.TaskGroups[0].Meta = map[string]string{"cni_ip_name": "db-${NOMAD_ALLOC_INDEX}"}
	server.Submit(named)
	server.Submit(agent.Job("ending", "host", 5))
	server.Submit(agent.Job("lasting", "host", 1))
	db, ending, lasting := server.Running("named", 1)[0].ID, server.Running("ending", 5), server.Running("lasting", 1)[0].ID

	short, swept, names := s.stock("short", ranges4(101)), s.stock("swept", ranges4(101)), s.stock("names", ranges4(110))
	kept, reclaimed := s.add(call{on: a, network: short, id: lasting}), s.add(call{on: a, network: short, id: ending[0].ID})
	s.add(call{on: a, network: swept, id: lasting})
	s.add(call{on: a, network: swept, id: ending[1].ID})
	dbAddr := s.add(call{on: a, network: names, id: db, args: "NOMAD_NAMESPACE=forged"})
	s.contains(s.mustOperate(b, names, "list"), "prod/db-0", "running", "prod/named")
	s.add(call{on: a, network: names, id: ending[2].ID, args: "IP=192.0.2.110"})
	// Of two that Nomad will forget, one is gone from its node and one is still there.
	forgotten := s.stock("forgotten", `"ranges": [[{"subnet": "198.51.100.0/24"}]]`)
	gone := s.add(call{on: a, network: forgotten, id: ending[3].ID})
	survivor := s.container(ending[4].ID)
	inUse := s.add(call{on: a, network: forgotten, container: survivor})
	s.Sh("rm " + survivor.File)
	// The one that is gone has left its path behind, as Nomad does when an unmount fails.
	a.Sh("mkdir -p /run/netns; touch /run/netns/" + ending[3].ID)
	// Each of these has a pool of one address, which only node-a can free.
	var successors []call
	for _, c := range []struct{ network, args string }{{"own-short", ""}, {"own-named", "IP_NAME=db"}, {"own-fixed", "IP=192.0.2.100"}} {
		n := s.stock(c.network, ranges4(100))
		s.add(call{on: a, network: n, id: ending[3].ID, args: c.args})
		successors = append(successors, call{on: a, network: n, id: "successor", args: c.args})
	}
	roomy := s.stock("own-roomy", ranges4(110))
	s.add(call{on: a, network: roomy, id: ending[2].ID})

	extra := call{on: b, network: short, id: "extra"}
	dbHeir := call{on: b, network: names, id: "db-heir", args: "IP_NAME=db-0;NOMAD_NAMESPACE=prod"}
	fixedHeir := call{on: b, network: names, id: "fixed-heir", args: "IP=192.0.2.110"}
	s.refused(extra, codeNoAddress)
	s.refused(dbHeir, codeRetry, db, "running")
	s.refused(fixedHeir, codeAddressTaken, "running")
	if out, err := s.operate(b, short, "release", kept); err == nil || !strings.Contains(out, "--force") {
		t.Errorf("release of a running allocation's address: %s", out)
	}

	// Nomad hides an allocation from a token without read-job, which must free nothing.
	blind := strings.ReplaceAll(agent.DocumentedPolicy(s.Host, "cluster-ipam.md"), `"read-job"`, "")
	s.Write("/run/lab/blind", server.TokenWith("blind", blind), 0o600)
	blindHeir := dbHeir
	blindHeir.network = s.stock("names", ranges4(110), `"tokenFile": "/run/lab/blind"`)
	s.refused(blindHeir, codeRetry, db, "forgotten")
	s.refused(call{on: b, network: blindHeir.network, id: lasting}, codeConfig, "read-job")
	s.stock("names", ranges4(110))
	const stranger = "00000000-0000-0000-0000-000000000001"
	s.refused(call{on: b, network: names, id: stranger, args: "NOMAD_ALLOC_ID=" + stranger}, codeConfig, "ipam.address")

	server.StopJob("ending")
	server.StopJob("named")
	// Another node cannot see whether a stopped allocation still has its address.
	s.refused(extra, codeNoAddress)
	s.refused(dbHeir, codeRetry, db, "stopped", "`nomad-cluster-ipam gc` on that node")
	s.refused(fixedHeir, codeAddressTaken, "stopped")
	s.contains(s.mustOperate(b, swept, "gc"), "still held", ending[1].ID)
	equal(s, "leases after another node's gc", len(s.leases(b, swept)), 2)
	extra.on = a
	equal(s, "the address reclaimed from a short pool", s.add(extra), reclaimed)
	s.mustOperate(a, names, "gc")
	equal(s, "the name of a stopped allocation", s.add(dbHeir), dbAddr)
	equal(s, "the fixed address of a stopped allocation", s.add(fixedHeir), "192.0.2.110")
	s.contains(s.mustOperate(a, swept, "gc"), "settled", ending[1].ID)
	equal(s, "leases after gc", len(s.leases(b, swept)), 1)
	equal(s, "the running allocation's lease", s.leases(b, short)[kept].State, "running")
	s.mustOperate(b, short, "release", "--force", kept)
	equal(s, "leases after a forced release", len(s.leases(b, short)), 1)

	agent.Wait(s.Host, func() error {
		s.Must(server.API.System().GarbageCollect())
		if leases := s.leases(b, forgotten); leases[gone].State != "forgotten" || leases[inUse].State != "forgotten" {
			return errors.New("the servers have not collected the allocations")
		}
		return nil
	})
	s.mustOperate(b, forgotten, "gc")
	equal(s, "forgotten leases after another node's gc", len(s.leases(b, forgotten)), 2)
	s.mustOperate(a, forgotten, "gc")
	if leases := s.leases(b, forgotten); len(leases) != 1 || leases[inUse].Holder.Container != survivor.ID {
		t.Errorf("forgotten leases after their own node's gc: %+v, want only %s", leases, inUse)
	}

	far := successors[1]
	far.on = b
	s.refused(far, codeRetry, "forgotten", "`nomad-cluster-ipam gc` on that node")
	for _, c := range successors {
		if _, err := s.try("ADD", c); err != nil {
			t.Errorf("%s: %v", c.network.List.Name, err)
		}
	}
	s.add(call{on: a, network: roomy, id: "successor"})
	equal(s, "leases after an ADD that had room", len(s.leases(b, roomy)), 1)
}
