package mesh

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/oracle"
	"nomad-bridge-cni/test/site"
)

const (
	policyVariable = "network/policy"
	// Each machine has its own /var/lib.
	policyFile  = "/var/lib/policy.json"
	sharedByVar = `"policyVariable": "` + policyVariable + `"`
	ownFileKey  = `"policyFile": "` + policyFile + `"`

	tenantsApart = `{"version": 1, "isolateNamespaces": true}`
	onlyAPI      = `{"version": 1, "rules": [{"select": {"namespace": "prod", "job": "db"}, "ingress": [{"from": [{"namespace": "prod", "job": "api"}]}]}]}`
)

// setPolicy puts the variable, and waits until it is in force on the nodes.
func (f *fixture) setPolicy(text string, nodes ...*site.Node) {
	f.T.Helper()
	f.put(policyVariable, map[string]string{"policy": text})
	for _, n := range nodes {
		agent.Wait(f.Host, func() error {
			// The ledger has the text before the kernel does, under the host lock.
			stored, err := n.Try("flock " + lab.HostLock + " cat " + lab.StateDir + "/policies/*.policy")
			if err == nil && !strings.HasSuffix(stored, "\n"+text) {
				err = fmt.Errorf("%s has not taken the policy", n.Name)
			}
			return err
		})
	}
}

// awaitKnown waits until each node knows the container's job, or that it has none.
func (f *fixture) awaitKnown(c *lab.Container, nodes ...*site.Node) {
	f.T.Helper()
	for _, n := range nodes {
		agent.Wait(f.Host, func() error {
			_, err := n.Try(fmt.Sprintf(`flock %s grep -qF '"%s"' -r /var/lib/nomad-bridge-cni/cluster/networks/mesh/remote`, lab.HostLock, c.IP()))
			return err
		})
	}
}

type placed struct {
	*lab.Container
	oracle.End
	node     *site.Node
	hostPort int
}

// TestPolicyAgainstOracle sends real packets between random jobs on three nodes, under random policies.
func TestPolicyAgainstOracle(t *testing.T) {
	lab.Parallel(t)
	firewalls := []lab.Firewall{lab.NFTables, lab.IPTablesNFT}
	for _, seed := range lab.Sample(t, []int{0, 1}) {
		firewall := firewalls[seed]
		t.Run(string(firewall), func(t *testing.T) {
			run(t, firewall, func(f *fixture) {
				random := rand.New(rand.NewPCG(uint64(seed), 16))
				f.put(policyVariable, map[string]string{"policy": `{"version": 1, "unidentified": "allow"}`})
				network := f.Network(name, clusterKey(dualStack, sharedByVar), ownFileKey, fmt.Sprint(`"builtin": `, seed == 0))
				nodes := []*site.Node{f.node("a", site.East, 1), f.node("b", site.East, 2), f.node("c", site.West, 3)}
				site.Join(name, nodes...)
				var all []placed
				for i := range 9 {
					p := placed{End: oracle.RandomContainer(random), node: nodes[i%3], hostPort: 9000 + i}
					p.Container = p.node.Container(fmt.Sprint("c", i), p.hostPort)
					p.Container.Args = p.End.Args()
					all = append(all, p)
					p.node.Add(network, p.Container)
					f.awaitKnown(p.Container, nodes[(i+1)%3], nodes[(i+2)%3])
				}
				open, tried := 0, 0
				for range 6 {
					policy := oracle.RandomPolicy(random, 6)
					f.setPolicy(policy.String(), nodes...)
					checks := checksOf(policy, random, all, nodes)
					passed, err := oracle.RunAll(checks)
					if open, tried = open+passed, tried+len(checks); err != nil {
						t.Fatalf("%v\n%s", err, policy)
					}
				}
				if open < tried/10 || open > tried*9/10 {
					t.Errorf("%d of %d connections were open, so the policies test little", open, tried)
				}
			})
		})
	}
}

// checksOf pairs each container with those of the other nodes, and with those nodes' hosts.
func checksOf(policy oracle.Policy, random *rand.Rand, all []placed, nodes []*site.Node) (checks []oracle.Check) {
	for _, c := range all {
		for _, addr := range site.AddrsOf(c.Container) {
			protocol := oracle.OneOf(random, lab.TCP, lab.UDP)
			add := func(from *lab.Netns, client, server oracle.End, serverName, host string, port int) {
				checks = append(checks, oracle.Check{
					From: from, Host: host, Protocol: protocol, Port: port, Server: serverName,
					Open: policy.Allows(client, server, protocol, lab.Port), Ends: fmt.Sprintf("%+v to %+v", client, server),
				})
			}
			mapped := addrLike(addr, c.node.V4(), c.node.V6())
			for _, from := range all {
				if from.node != c.node {
					add(from.Netns, from.End, c.End, c.ID, addr, lab.Port)
					add(from.Netns, from.End, c.End, c.ID, mapped, c.hostPort)
				}
			}
			for _, n := range nodes {
				if n == c.node {
					continue
				}
				gateways := n.Gateways(name)
				atGateway := oracle.End{OtherHost: true, Addr: addrLike(addr, gateways[0], gateways[1])}
				onLAN := oracle.End{OtherHost: true, Addr: addrLike(addr, n.V4(), n.V6())}
				add(n.Netns, atGateway, c.End, c.ID, addr, lab.Port)
				add(n.Netns, onLAN, c.End, c.ID, mapped, c.hostPort)
				add(c.Netns, c.End, atGateway, n.Name, atGateway.Addr, lab.Port)
				add(c.Netns, c.End, onLAN, n.Name, onLAN.Addr, lab.Port)
			}
		}
	}
	return checks
}

func (f *fixture) underPolicy(text string) *trio {
	f.put(policyVariable, map[string]string{"policy": text})
	n := f.trio(clusterKey(site.Range4, sharedByVar), ownFileKey)
	f.awaitConnected(n.ca, n.cb, n.cc)
	return n
}

// Under a policy, a full comparison reads the jobs of every node.
func TestJoinTakesTheFastPath(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		n := f.underPolicy(tenantsApart)
		n.a.KillAgent()
		n.a.StartAgent("--log-level", "debug", "--interval", "1h")
		var late *site.Node
		var joining lab.Transactions
		// A join may meet one of the comparisons with which an agent starts.
		for number := 4; number < 9 && !joining.OnlyFast(); number++ {
			late = f.node(fmt.Sprint("late", number), site.West, number)
			// The node has no container yet. a's route to it shows that the join is among these transactions.
			joining = n.a.AgentTransactionsOf(func() {
				late.StartAgent()
				site.Converge(name, n.a, late)
			})
		}
		if !joining.OnlyFast() {
			t.Fatalf("no join took only the fast path; the last had the transactions %+v", joining)
		}

		afterwards := n.a.AgentTransactionsOf(func() {
			friend, outsider := n.add(late, "friend", "prod/web"), n.add(late, "outsider", "ci/build")
			f.awaitConnected(n.ca, friend)
			f.awaitKnown(outsider, n.a)
			outsider.Misses(n.ca.IP(), lab.Port)
			f.Must(friend.ReachAsItself(n.a.V4(), 8080, n.ca.ID))
			contains(t, n.a.Run(site.Plugin, "repair", "--dry-run"), "Nothing to mend")
		})
		equal(t, "the new node's jobs take the fast path", afterwards.Fast > 0, true)
		equal(t, "repairs after the join", afterwards.Mended, 0)

		// The log would have shown a comparison, and a repair.
		subnet := late.Subnets(name)[0].String()
		mending := n.a.AgentTransactionsOf(func() {
			n.a.Sh("ip route del " + subnet)
			site.Converge(name, n.a, late)
		})
		if mending.Full == 0 || mending.Mended == 0 {
			t.Errorf("a deleted route led to the transactions %+v", mending)
		}
	})
}

func TestPolicyFromAVariable(t *testing.T) {
	run(t, lab.IPTablesNFT, func(f *fixture) {
		// No container starts before there is a policy.
		network, early := f.Network(name, clusterKey(site.Range4, sharedByVar), ownFileKey), f.node("early", site.East, 9)
		early.StartAgent()
		early.AwaitProblem(name, "policy", "does not exist", "nomad-bridge policy push")
		f.Eventually(func() error {
			_, err := os.Stat(early.Path("/var/lib/nomad-bridge-cni/cluster/networks/mesh/membership.json"))
			return err
		})
		f.Refused(early.Call("ADD", network, early.Container("refused").As("prod/web")), codeRetry, "policyFile", "nomad-bridge policy push")

		n := f.underPolicy(openPolicy)
		early.AwaitNoProblem(name)
		db, api := n.add(n.a, "db", "prod/db"), n.add(n.c, "api", "prod/api")
		f.awaitKnown(api, n.a)
		kept, ended := f.connect(api, db, 6000), f.connect(n.cc, db, 6001)

		f.Write("/run/lab/next.json", "\ufeff"+strings.ReplaceAll(onlyAPI, ", ", ",\r\n"), 0o644)
		out, err := f.server.Command("var", "put", "-force", policyVariable, "policy=@/run/lab/next.json").CombinedOutput()
		if err != nil {
			t.Fatalf("nomad var put: %v: %s", err, out)
		}
		f.Eventually(func() error { return n.cc.Miss(db.IP(), lab.Port) })
		f.Eventually(func() error {
			if ended() == nil {
				return errors.New("the forbidden connection still works")
			}
			return nil
		})
		f.Must(kept())

		for items, phrase := range map[[2]string]string{
			{"policy", `{"version": 1, "rule": []}`}: `line 1`, {"policy", "{"}: "not a valid policy", {"other", openPolicy}: `no item "policy"`,
		} {
			f.put(policyVariable, map[string]string{items[0]: items[1]})
			n.a.AwaitProblem(name, "policy", phrase, "last good policy")
			n.cc.Misses(db.IP(), lab.Port)
			api.Reaches(db.IP(), lab.Port, db.ID)
			f.setPolicy(onlyAPI, n.a)
			n.a.AwaitNoProblem(name)
		}
	})
}

// connect opens a connection that stays. echo returns an error once it has ended.
func (f *fixture) connect(from, to *lab.Container, port int) (echo func() error) {
	return f.connectAt(from.Netns, to, to.IP(), port)
}

// connectAt is connect through an address at which the container's port is mapped with the same number.
func (f *fixture) connectAt(from *lab.Netns, to *lab.Container, addr string, port int) (echo func() error) {
	var listener net.Listener
	f.Must(to.Do(func() (err error) {
		listener, err = new(net.ListenConfig).Listen(f.T.Context(), "tcp4", fmt.Sprint(":", port))
		return err
	}))
	defer listener.Close()
	client, err := from.Dial(lab.TCP, addr, port, 5*time.Second)
	f.Must(err)
	server, err := listener.Accept()
	f.Must(err)
	go func() { _, _ = io.Copy(server, server) }() // until the sandbox ends
	return func() error {
		_, writeErr := client.Write([]byte{1})
		deadlineErr := client.SetReadDeadline(time.Now().Add(5 * time.Second))
		_, err := client.Read(make([]byte, 1))
		return errors.Join(writeErr, deadlineErr, err)
	}
}
