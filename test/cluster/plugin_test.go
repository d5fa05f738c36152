package cluster

import (
	"encoding/json"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// pair is two machines that call the plugin themselves, and a server.
type pair struct {
	*site
	server *agent.Agent
	a, b   *agent.Machine
}

func (s *site) pair() pair {
	p := pair{site: s}
	p.a, _ = s.machine("node-a", 11)
	p.b, _ = s.machine("node-b", 12)
	p.server = s.server(agent.Config{})
	return p
}

// onPair runs the parts in one sandbox, since a server takes seconds to start.
// Each part has a network of its own.
func onPair(t *testing.T, parts ...func(pair)) {
	t.Helper()
	if !agent.Isolate(t) {
		return
	}
	p := newSite(t).pair()
	for _, part := range parts {
		part(p)
	}
}

func TestCommands(t *testing.T) {
	onPair(t, resultIsHostLocals, oneOwnerAcrossNodes, fixedAddresses, namedAddresses, gcKeepsToItsNode, neighboursLearnAMove, underOurPlugin)
}

func TestFaults(t *testing.T) { onPair(t, uncertainWrites, wrongTokens, namespaces, outage) }

func resultIsHostLocals(p pair) {
	const settings = `"routes": [{"dst": "0.0.0.0/0"}, {"dst": "10.0.0.0/8", "gw": "192.0.2.9"}], "dataDir": "/run/elsewhere"`
	n := p.stock("like.host-local", dualStack, settings)
	for _, version := range []string{"0.2.0", "0.4.0", "1.1.0"} {
		stock := n.Call("ADD", nil).Set("cniVersion", `"`+version+`"`).Set("ipam", "{"+dualStack+","+settings+"}").
			Setenv("CNI_CONTAINERID", version).Setenv("CNI_IFNAME", "eth0").Setenv("CNI_NETNS", "/run/netns/none")
		stock.Program = lab.StockDir() + "/host-local"
		ours := p.must("ADD", call{on: p.a, network: n, id: version, keys: map[string]string{"cniVersion": `"` + version + `"`}})
		equal(p.site, "the result in "+version, string(ours), string(stock.Must()))
	}
	p.a.Sh("test -d /run/elsewhere; test ! -e /var/lib/cni")
}

func oneOwnerAcrossNodes(p pair) {
	n := p.stock("shared", ranges4(119), `"timeout": "60s"`)
	var calls []call
	for i := range 10 { // both nodes use the same container IDs
		calls = append(calls, call{on: p.a, network: n, id: fmt.Sprint("c", i)}, call{on: p.b, network: n, id: fmt.Sprint("c", i)})
	}
	var wg sync.WaitGroup
	for _, c := range calls {
		wg.Go(func() {
			if _, err := p.try("ADD", c); err != nil {
				p.T.Error(err)
			}
		})
	}
	wg.Wait()
	leases := p.leases(p.a, n)
	for _, c := range calls {
		holder := leases[p.add(c)].Holder
		equal(p.site, "the holder of a repeated ADD's address", holder.Node+" "+holder.Container, c.on.Name+" "+c.id)
	}
	extra := call{on: p.a, network: n, id: "extra"}
	p.refused(extra, codeNoAddress, "no IP addresses available")
	equal(p.site, "gc's output", p.mustOperate(p.b, n, "gc"), "")

	freed := p.add(calls[1])
	p.must("CHECK", calls[1])
	p.must("DEL", calls[1])
	p.must("DEL", calls[1])
	_, err := p.try("CHECK", calls[1])
	p.Refused(err, codeNoLease)
	p.must("CHECK", calls[0])
	equal(p.site, "the one free address", p.add(extra), freed)

	p.mustOperate(p.a, n, "release", "--node", "node-b")
	equal(p.site, "leases after node-b's were released", len(p.leases(p.a, n)), 11)
}

func fixedAddresses(p pair) {
	n := p.stock("fixed", dualStack)
	first := call{on: p.a, network: n, id: "first", args: "IP=192.0.2.107,2001:db8:1::105/64;NOMAD_JOB_ID=a=b"}
	equal(p.site, "IP=", p.add(first), "192.0.2.107,2001:db8:1::105")
	second := call{on: p.b, network: n, id: "second", args: "IP=2001:db8:1::105"}
	p.refused(second, codeAddressTaken, "2001:db8:1::105", "container first on node-a")
	equal(p.site, "leases after a half-served ADD", len(p.leases(p.a, n)), 2)
	first.args = "IP=192.0.2.108"
	p.refused(first, codeAddressTaken, "send DEL first")
	for args, phrase := range map[string]string{
		"IP=192.0.2.99": "outside the ranges", "IP=nonsense": "CNI_ARGS IP", "IP=192.0.2.101,192.0.2.102": "same range set", "IP_NAME=../x": "CNI_ARGS IP_NAME",
	} {
		p.refused(call{on: p.b, network: n, id: "bad", args: args}, codeConfig, phrase)
	}

	p.contains(p.mustOperate(p.b, n, "release", "192.0.2.107"), "released 192.0.2.107", "released 2001:db8:1::105")
	second.keys = map[string]string{"runtimeConfig": `{"ips": ["192.0.2.107/24"]}`}
	equal(p.site, "the ips capability", p.add(second), "192.0.2.107,2001:db8:1::105")
	p.must("DEL", call{on: p.a, network: n, id: "first"})
	equal(p.site, "the holder after its predecessor's DEL", p.leases(p.a, n)["192.0.2.107"].Holder.Container, "second")
}

func namedAddresses(p pair) {
	n := p.stock("named", ranges4(101))
	db := call{on: p.a, network: n, id: "db", args: "IP_NAME=db;IP=192.0.2.101"}
	equal(p.site, "a name with a fixed address", p.add(db), "192.0.2.101")
	heir := call{on: p.b, network: n, id: "db", args: "IP_NAME=db"}
	p.refused(heir, codeRetry, "default/db", "on node-a")
	equal(p.site, "the same name in another namespace", p.add(call{on: p.b, network: n, id: "other", args: "IP_NAME=db;NOMAD_NAMESPACE=prod"}), "192.0.2.100")

	p.must("DEL", call{on: p.a, network: n, id: "db"})
	p.contains(p.mustOperate(p.a, n, "list"), "default/db  reserved", "prod/db     held      node-b  other")
	p.refused(call{on: p.a, network: n, id: "plain"}, codeNoAddress)
	p.refused(call{on: p.a, network: n, id: "plain", args: "IP=192.0.2.101"}, codeAddressTaken, "reserved for the name default/db")
	p.refused(call{on: p.a, network: n, id: "plain", args: "IP_NAME=db;IP=192.0.2.100"}, codeAddressTaken, "--forget")
	equal(p.site, "the name on its next node", p.add(heir), "192.0.2.101")

	p.contains(p.mustOperate(p.a, n, "release", "--name", "db"), "stays reserved")
	equal(p.site, "the name after a release", p.add(db), "192.0.2.101")
	p.mustOperate(p.a, n, "release", "--forget", "--name", "prod/db")
	equal(p.site, "a forgotten name's address", p.add(call{on: p.a, network: n, id: "plain"}), "192.0.2.100")
	if out, err := p.operate(p.a, n, "release", "--name", "prod/db"); err == nil || !strings.Contains(out, "no lease matches") {
		p.T.Errorf("release of an unknown name: %s", out)
	}
}

func gcKeepsToItsNode(p pair) {
	n := p.stock("collected", ranges4(110))
	kept, far := p.add(call{on: p.a, network: n, id: "kept"}), p.add(call{on: p.b, network: n, id: "far"})
	p.add(call{on: p.a, network: n, id: "dropped"})
	p.must("GC", call{on: p.a, network: n})
	equal(p.site, "leases after GC without a list", len(p.leases(p.a, n)), 3)
	p.must("GC", call{on: p.a, network: n, keys: map[string]string{"cni.dev/valid-attachments": `[{"containerID": "kept", "ifname": "eth0"}]`}})
	leases := p.leases(p.a, n)
	if len(leases) != 2 || leases[kept].State != "held" || leases[far].State != "held" {
		p.T.Errorf("leases after GC: %+v", leases)
	}
}

// neighboursLearnAMove sends nothing to the new holder before it looks at the
// neighbour's tables, so only the holder's own announcements can have changed them.
func neighboursLearnAMove(p pair) {
	for name, n := range map[string]*lab.Network{
		"stock":   p.stock("moving-stock", dualStack),
		"wrapped": p.Network("moving-wrapped", `"delegates": [`+macvlan(dualStack)+`]`),
	} {
		on := func(m *agent.Machine, c *lab.Container) call {
			// The distribution's macvlan may be too old to announce an IPv6 address itself.
			return call{
				on: m, network: n, container: c, args: "IgnoreUnknown=1;IP_NAME=db",
				stockDir: filepath.Join(lab.Root(), "build", "cni-old"), keys: map[string]string{"cniVersion": `"1.0.0"`},
			}
		}
		p.Sh("ip neigh flush dev lan")
		old, heir := p.container("old-"+name), p.container("heir-"+name)
		addrs := p.add(on(p.a, old))
		for addr := range strings.SplitSeq(addrs, ",") {
			p.Reaches(addr, lab.Port, old.Name)
		}
		p.must("DEL", call{on: p.a, network: n, container: old})
		equal(p.site, "the moved addresses", p.add(on(p.b, heir)), addrs)
		var links []struct{ Address string }
		p.Must(json.Unmarshal([]byte(heir.Sh("ip -json link show eth0")), &links))
		for addr := range strings.SplitSeq(addrs, ",") {
			p.Eventually(func() error {
				if entry := p.Sh("ip neigh show dev lan " + addr); !strings.Contains(entry, links[0].Address) {
					return fmt.Errorf("%s: the neighbour has %q, want %s", name, entry, links[0].Address)
				}
				return nil
			})
			p.Reaches(addr, lab.Port, heir.Name)
		}

		// The address must fall silent before the cluster hears that it is free.
		if name == "stock" {
			direct := n.Call("DEL", heir)
			cmd := p.b.Command(binary())
			cmd.Stdin, cmd.Env = direct.Cmd().Stdin, direct.Cmd().Env
			p.Must(cmd.Run())
			equal(p.site, "addresses after IPAM's DEL alone", heir.Sh("ip -o addr show dev eth0 scope global"), "")
		}
		p.must("DEL", call{on: p.b, network: n, container: heir})
	}
}

func underOurPlugin(p pair) {
	n := p.Network("wrapped", `"hostAccess": {}`, `"delegates": [`+macvlan(ranges4(110))+`, {"type": "tuning"}]`)
	here, there := call{on: p.a, network: n, container: p.container("here")}, call{on: p.b, network: n, container: p.container("there")}
	mend := p.Shadow("tuning", `[ "$CNI_COMMAND" != ADD ] || fail broken; real`)
	p.refused(here, 100, "broken")
	equal(p.site, "leases after a rollback", len(p.leases(p.a, n)), 0)
	mend()

	addr := p.add(here)
	equal(p.site, "a repeated ADD", p.add(here), addr)
	p.a.Reaches(addr, lab.Port, "here")
	here.container.Reaches(p.add(there), lab.Port, "there")
	p.mustOperate(p.a, n, "gc")
	p.must("GC", call{on: p.a, network: n, container: here.container, keys: map[string]string{
		"cniVersion": `"1.1.0"`, "cni.dev/valid-attachments": `[{"containerID": "here", "ifname": "eth0"}]`,
	}})
	equal(p.site, "host leases", strings.Count(p.mustOperate(p.a, n, "list"), "nomad-bridge-cni-host-"), 2)
	equal(p.site, "all leases", len(p.leases(p.a, n)), 4)
	p.must("DEL", here)
	p.must("DEL", there)
	equal(p.site, "leases after the last DEL", len(p.leases(p.a, n)), 0)
}

func uncertainWrites(p pair) {
	r := p.relay(p.server)
	// Each case has a pool of one address, so a leak or a second owner shows at once.
	scene := func(name string) (n *lab.Network, troubled, other call) {
		troubled = call{on: p.a, network: p.stock(name, ranges4(100), r.key, `"timeout": "2s"`), id: "troubled"}
		n = p.stock(name, ranges4(100))
		return n, troubled, call{on: p.b, network: n, id: "other"}
	}

	n, troubled, _ := scene("repeated")
	r.set(loseOneAnswer)
	equal(p.site, "the address after a lost answer", p.add(troubled), "192.0.2.100")
	equal(p.site, "its holder", p.leases(p.b, n)["192.0.2.100"].Holder.Container, "troubled")

	n, troubled, other := scene("applied")
	r.set(loseAnswers)
	p.refused(troubled, codeRetry)
	p.refused(other, codeNoAddress)
	r.set(none)
	p.must("DEL", troubled)
	p.mustOperate(p.a, n, "gc") // on a slow machine, the brief DEL runs out of time
	p.add(other)

	n, troubled, other = scene("late")
	r.set(holdWrites)
	p.refused(troubled, codeRetry)
	r.set(none)
	p.must("DEL", troubled)
	p.mustOperate(p.a, n, "gc")
	equal(p.site, "the status of a write that comes after its rollback", r.deliver(), http.StatusConflict)
	p.add(other)
}

func outage(p pair) {
	r := p.relay(p.server)
	n := p.Network("outage", `"hostAccess": {}`, `"delegates": [`+macvlan(ranges4(110), r.key)+`]`)
	stock := p.stock("outage-stock", `"ranges": [[{"subnet": "198.51.100.0/24"}]]`, r.key)
	staying, leaving := call{on: p.a, network: n, container: p.container("staying")}, call{on: p.a, network: n, container: p.container("leaving")}
	plain := call{on: p.a, network: stock, id: "plain"}
	addr, left := p.add(staying), p.add(leaving)
	p.add(plain)

	r.set(silence)
	before := r.requests.Load()
	p.must("CHECK", staying)
	p.must("CHECK", plain)
	p.must("STATUS", plain)
	equal(p.site, "requests of CHECK and STATUS", r.requests.Load()-before, 0)
	// On node-b this is the host's own lease, with all the DELs around it.
	newcomer := call{on: p.b, network: n, container: p.container("newcomer")}
	for range 2 {
		p.refused(newcomer, codeRetry, "no answer from Nomad")
	}
	p.must("DEL", newcomer)
	equal(p.site, "requests that waited in two failed ADDs and their DELs", r.requests.Load()-before, 2)
	p.must("DEL", leaving)
	p.must("DEL", plain)
	p.Reaches(addr, lab.Port, "staying")

	r.set(none)
	equal(p.site, "the lease of an offline DEL", p.leases(p.b, n)[left].Holder.Container, "leaving")
	p.contains(p.mustOperate(p.a, stock, "gc"), "settled the claim of container plain")
	equal(p.site, "leases after gc", len(p.leases(p.b, stock)), 0)
	// The next ADD settles it too, or else it could not have this address.
	newcomer.on, newcomer.args = p.a, "IP="+left
	p.Eventually(func() error { _, err := p.try("ADD", newcomer); return err })
}

func wrongTokens(p pair) {
	attempt := func(name, token string) call {
		p.Write("/run/lab/"+name, token, 0o600)
		return call{on: p.a, network: p.stock("tokens", ranges4(100), `"tokenFile": "/run/lab/`+name+`"`), id: name}
	}
	right := attempt("right", p.token)
	p.add(right)
	p.refused(attempt("unknown", "99999999-1111-4222-8333-444444444444"), codeConfig, "403", "tokenFile")
	p.refused(attempt("verbose", "Secret ID = "+p.token), codeConfig, "nothing else")
	p.refused(call{on: p.a, network: p.stock("tokens", ranges4(100), `"tokenFile": ""`), id: "none"}, codeConfig, "403")
	p.refused(call{on: p.a, network: p.stock("tokens", ranges4(100), `"tokenFile": "`+p.token+`"`), id: "pasted"}, codeConfig, "tokenFile")
	p.refused(call{on: p.a, network: p.stock("tokens", ranges4(100), `"token": "`+p.token+`"`), id: "inline"}, codeConfig, "tokenFile")

	// The policy is the least: each capability is needed. TestReclaim covers read-job.
	for capability, other := range map[string]string{"read": "write", "write": "read"} {
		policy := strings.Replace(agent.DocumentedPolicy(p.Host, "cluster-ipam.md"), `"read", "write"`, `"`+other+`"`, 1)
		c := attempt("no-"+capability, p.server.TokenWith("no-"+capability, policy))
		c.keys = map[string]string{"name": `"empty"`}
		p.refused(c, codeConfig, "403")
	}

	attempt("right", "")
	p.must("DEL", right)
	attempt("right", p.token)
	equal(p.site, "the address of a DEL that had no token", p.add(attempt("heir", p.token)), "192.0.2.100")
}
