package cluster

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

func TestRestores(t *testing.T) { onPair(t, callsWriteBack, poolIsSharedWithTheRelease) }

// snapshot saves the server's state, and returns a function that restores it.
func (p pair) snapshot() (restore func()) {
	stream, err := p.server.API.Operator().Snapshot(nil)
	p.Must(err)
	defer stream.Close()
	saved, err := io.ReadAll(stream)
	p.Must(err)
	return func() {
		_, err := p.server.API.Operator().SnapshotRestore(bytes.NewReader(saved), nil)
		p.Must(err)
		agent.Ready(p.server)
	}
}

// rebuild replaces the server with an empty one, and the token with one of that.
func (p pair) rebuild() {
	p.server.Kill()
	p.Must(os.RemoveAll(filepath.Join(p.server.Dir, "data")))
	p.server.Start()
	p.authorize(p.server)
}

// holders describes each lease by the last byte of its address, its name and its holder.
func (p pair) holders(n *lab.Network) string {
	var words []string
	leases := p.leases(p.a, n)
	for _, addr := range slices.Sorted(maps.Keys(leases)) {
		l := leases[addr]
		holder, _, _ := strings.Cut(l.Holder.Container, "-bridge-cni-")
		words = append(words, strings.TrimPrefix(addr, "192.0.2.")+":"+l.Name.Label+":"+holder)
	}
	return strings.Join(words, " ")
}

func (p pair) start(m *agent.Machine, n *lab.Network, id, name string) call {
	c := call{on: m, network: n, container: p.container(id), args: "IgnoreUnknown=1;IP_NAME=" + name}
	p.add(c)
	return c
}

func callsWriteBack(p pair) {
	n := p.stock("restored", ranges4(104), patient)
	old, ended := p.start(p.a, n, "old", "db"), p.start(p.a, n, "ended", "")
	restore := p.snapshot()
	p.must("DEL", old)
	p.must("DEL", ended)
	heir, web, spare := p.start(p.b, n, "heir", "db"), p.start(p.b, n, "web", "web"), p.start(p.b, n, "spare", "")
	restore()
	equal(p.site, "leases after the restore", p.holders(n), "100:db:old 101::ended")

	// Before node-b has noticed, only the LAN knows of its containers.
	late := p.start(p.a, n, "late", "")
	equal(p.site, "leases after node-a's ADD", p.holders(n), "100:db: 104::late")
	p.refused(call{on: p.a, network: n, id: "rival", args: "IP_NAME=db"}, codeRetry, "192.0.2.100", "in use by a neighbour")
	p.must("DEL", spare)
	equal(p.site, "leases after node-b's DEL", p.holders(n), "100:db:heir 102:web:web 104::late")

	// The same snapshot again. This time node-b comes first, and cannot tell the lease that has come back from a live one.
	p.must("DEL", web)
	restore()
	out, _ := p.operate(p.b, n, "gc")
	p.contains(out, "still has 192.0.2.100, which is leased to container old", "wrote back the name default/web")
	p.contains(p.mustOperate(p.a, n, "gc"), "released 192.0.2.100 again", "released 192.0.2.101 again")
	p.contains(p.mustOperate(p.b, n, "gc"), "wrote back the lease of 192.0.2.100")
	equal(p.site, "leases after gc", p.holders(n), "100:db:heir 102:web: 104::late")
	p.Reaches("192.0.2.100", lab.Port, "heir")

	// A lease that an operator has taken from a running container does not go to the one beside it.
	p.mustOperate(p.a, n, "release", "192.0.2.104")
	p.refused(call{on: p.a, network: n, id: "beside", args: "IP=192.0.2.104"}, codeAddressTaken, "in use by container late")
	p.contains(p.mustOperate(p.a, n, "gc"), "wrote back the lease of 192.0.2.104")

	p.must("DEL", heir)
	moved := p.start(p.a, n, "moved", "db")
	equal(p.site, "leases after the name has moved", p.holders(n), "100:db:moved 102:web: 104::late")
	p.must("DEL", moved)
	p.must("DEL", late)
}

func poolIsSharedWithTheRelease(p pair) {
	p.InstallIn(releasedDir, lab.LastRelease)
	n := p.stock("mixed", ranges4(102))
	restore := p.snapshot()
	old := call{on: p.a, network: n, id: "old", released: true}
	equal(p.site, "the release's address", p.add(old), "192.0.2.100")
	squat(p.a, "macvlan", "old", 100)
	p.start(p.b, n, "new", "db")
	p.refused(call{on: p.a, network: n, id: "rival", args: "IP_NAME=db", released: true}, codeRetry, "container new")

	// The journal that the release has written is enough, once its node is upgraded.
	restore()
	p.mustOperate(p.b, n, "gc")
	old.released = false
	equal(p.site, "a repeated ADD after the upgrade", p.add(old), "192.0.2.100")
	equal(p.site, "leases", p.holders(n), "100::old 101:db:new")
	old.released = true
	p.must("DEL", old)
	equal(p.site, "leases after the release's DEL", p.holders(n), "101:db:new")
}

func TestAgentWritesLeasesBack(t *testing.T) {
	onPair(t, func(p pair) {
		r := p.relay(p.server)
		entry := strings.Replace(macvlan(ranges4(110), r.key), `{`, `{"master": "eth0", `, 1)
		n := p.Network("watched", `"hostAccess": {}`, `"delegates": [`+entry+`]`)
		// node-b has the conflist too, but no container.
		for _, m := range []*agent.Machine{p.a, p.b} {
			cmd := m.Command(filepath.Join(lab.BinDir(), "nomad-bridge-agent"), "run")
			cmd.Env = p.AgentCmd().Env
			p.Start(cmd)
		}
		ended := p.start(p.a, n, "ended", "")
		restore := p.snapshot()
		p.start(p.a, n, "db", "db")
		p.must("DEL", ended)
		const want = "100::nomad 102:db:db"
		equal(p.site, "leases", p.holders(n), want)

		for _, goBack := range []func(){restore, p.rebuild} {
			goBack()
			agent.Wait(p.Host, func() error {
				if got := p.holders(n); got != want {
					return fmt.Errorf("the leases are %q, want %q", got, want)
				}
				return nil
			})
		}

		// At rest, there is nothing between one stale read and the next.
		agent.Wait(p.Host, func() error {
			requests, stale := r.requests.Load(), r.stale.Load()
			agent.Wait(p.Host, func() error {
				if r.stale.Load() == stale {
					return errors.New("the agent has not read its marker")
				}
				return nil
			})
			if others := r.requests.Load() - requests - (r.stale.Load() - stale); others > 0 {
				return fmt.Errorf("%d requests needed the leader", others)
			}
			return nil
		})
		markers, _, err := p.server.API.Variables().PrefixList("nomad-cluster-ipam/watched/nodes/", nil)
		p.Must(err)
		equal(p.site, "nodes that have written", len(markers), 1)
	})
}

func namespaces(p pair) {
	_, err := p.server.API.Namespaces().Register(&api.Namespace{Name: "network"}, nil)
	p.Must(err)
	documented := agent.DocumentedPolicy(p.Host, "cluster-ipam.md")
	in := func(namespace, token string) call {
		p.Write("/run/lab/token-"+namespace, token, 0o600)
		n := p.stock("spaced", ranges4(100), `"namespace": "`+namespace+`"`, `"tokenFile": "/run/lab/token-`+namespace+`"`)
		return call{on: p.a, network: n, id: "c"}
	}
	least := p.server.TokenWith("network", strings.Replace(documented, `"default"`, `"network"`, 1))
	p.add(in("network", least))

	// The first token may not write there, and the others may.
	p.refused(in("networks", least), codeConfig, "ipam.")
	for _, token := range []string{p.server.TokenWith("typo", strings.Replace(documented, `"default"`, `"networks"`, 1)), p.server.Token} {
		typo := in("networks", token)
		p.refused(typo, codeConfig, `"networks" does not exist`, "ipam.namespace")
		out, _ := p.operate(p.a, typo.network, "list")
		p.contains(out, "ipam.namespace")
		p.must("DEL", typo)
	}
	stray, _, err := p.server.API.Variables().List(&api.QueryOptions{Namespace: "networks"})
	p.Must(err)
	equal(p.site, "variables in the mistyped namespace", len(stray), 0)

	// The DEL has waited for the right namespace.
	heir := in("network", least)
	heir.id = "heir"
	equal(p.site, "the one address", p.add(heir), "192.0.2.100")
}
