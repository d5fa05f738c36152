package mesh

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/oracle"
	"nomad-bridge-cni/test/site"
)

// fault is one thing that goes wrong.
type fault struct {
	name  string
	begin func(m *model, n *member)
	// end takes the cause away. aftercare is what the product needs from Nomad or the operator
	// once all causes on the node are gone. Either may be nil.
	end, aftercare func(m *model, n *member)
	// everywhere says that it strikes the server, and so every node.
	everywhere bool
	// costsTraffic says that it may end allowed connections.
	costsTraffic bool
	// silences says that it keeps an agent from the server.
	silences bool
}

var (
	flushed   = &fault{name: "flush the ruleset", begin: flushRuleset, end: reloadFirewall, costsTraffic: true}
	tableLost = &fault{name: "delete a table", begin: deleteTable, end: reloadFirewall, costsTraffic: true}

	recordsLost = &fault{name: "lose all records", begin: loseRecords, aftercare: rebuildRecords, costsTraffic: true}
	recordHurt  = &fault{name: "harm a record", begin: harmRecord, aftercare: rebuildRecords, costsTraffic: true}
	stateHurt   = &fault{name: "harm a lasting file", begin: harmLastingFile, aftercare: sweep, costsTraffic: true}
	runFull     = &fault{name: "fill /run", begin: fill("/run"), end: free("/run"), aftercare: sweep}
	diskFull    = &fault{name: "fill /var/lib", begin: fill("/var/lib"), end: free("/var/lib"), aftercare: sweep}

	agentStopped = &fault{name: "stop the agent", begin: stopAgent, end: startAgent, silences: true}
	agentKilled  = &fault{name: "kill the agent", begin: killAgent, end: startAgent, silences: true}
	agentCutOff  = &fault{name: "cut the agent off", begin: cutOff, end: reconnect, silences: true}

	serverDown = &fault{name: "kill the server", begin: killServer, end: startServer, everywhere: true, silences: true}
	restored   = &fault{name: "restore the snapshot", begin: restoreSnapshot, end: putPolicyAgain, everywhere: true}
	rebuilt    = &fault{name: "rebuild the server", begin: rebuildServer, end: refillServer, everywhere: true, silences: true}
)

// trouble is the faults that strike one node together, in this order.
type trouble []*fault

var troubles = []trouble{
	{restored}, {serverDown}, {agentCutOff},
	{flushed}, {tableLost}, {agentStopped},
	{agentKilled, flushed}, {agentStopped, tableLost}, {agentKilled},
	{recordHurt}, {stateHurt}, {recordsLost},
	{recordsLost, flushed}, {runFull, flushed}, {runFull},
	{diskFull}, {agentKilled, recordHurt}, {agentKilled, stateHurt},
	{rebuilt},
}

func (t trouble) String() string {
	var names []string
	for _, f := range t {
		names = append(names, f.name)
	}
	return strings.Join(names, " and ")
}

func (t trouble) isEverywhere() bool {
	return slices.ContainsFunc(t, func(f *fault) bool { return f.everywhere })
}

func (t trouble) silences() bool {
	return slices.ContainsFunc(t, func(f *fault) bool { return f.silences })
}

// mayOverlap keeps two faults of the server apart. It also keeps a restore from an agent that
// cannot hear of it, and so cannot write again what the restore has taken back.
func (t trouble) mayOverlap(other trouble) bool {
	if t.isEverywhere() && other.isEverywhere() {
		return false
	}
	hidesRestore := func(a, b trouble) bool { return slices.Contains(a, restored) && b.silences() }
	return !hidesRestore(t, other) && !hidesRestore(other, t)
}

// drawTroubles returns one, or two for different nodes.
func (m *model) drawTroubles() []trouble {
	first := m.troubles.draw(m.random, func(trouble) bool { return true })
	if m.random.IntN(2) == 0 {
		return []trouble{first}
	}
	return []trouble{first, m.troubles.draw(m.random, first.mayOverlap)}
}

// ongoing is a trouble that has begun.
type ongoing struct {
	trouble
	node *member
}

func (o *ongoing) strikes(n *member) bool { return o.node == n || o.isEverywhere() }

func (m *model) isSound() bool { return len(m.ongoing) == 0 }

// sound reports whether no fault strikes a node.
func (m *model) sound(n *member) bool {
	return !slices.ContainsFunc(m.ongoing, func(o *ongoing) bool { return o.strikes(n) })
}

func (m *model) suffers(f *fault) bool {
	return slices.ContainsFunc(m.ongoing, func(o *ongoing) bool { return slices.Contains(o.trouble, f) })
}

func (m *model) serverIsUp() bool { return !m.suffers(serverDown) }

func (m *model) begin(t trouble, at *member) {
	m.step(fmt.Sprintf("FAULT on %s: %s", at.Name, t), func() {
		o := &ongoing{t, at}
		m.ongoing = append(m.ongoing, o)
		m.counts["faults"] += len(t)
		for _, n := range m.nodes {
			if o.strikes(n) {
				n.disturbed, n.recovering = true, true
			}
		}
		m.expectOldVariable()
		for _, f := range t {
			if f.costsTraffic {
				m.exposeFlows(at)
			}
			f.begin(m, at)
		}
	})
}

// end ends a trouble. After the last one, every allowed path must work and no agent may complain.
func (m *model) end(o *ongoing) {
	m.step(fmt.Sprintf("END on %s: %s", o.node.Name, o.trouble), func() {
		for _, f := range o.trouble {
			if f.end != nil {
				f.end(m, o.node)
			}
		}
		for _, f := range o.trouble {
			if f.aftercare != nil {
				f.aftercare(m, o.node)
			}
		}
		m.ongoing = slices.DeleteFunc(m.ongoing, func(other *ongoing) bool { return other == o })
	})
	if m.isSound() {
		m.probe(m.allPaths())
		m.await(m.agentsAreContent)
		m.await(m.storeHasEveryNode)
	}
}

func (m *model) agentsAreContent() error {
	for _, n := range m.nodes {
		problems, err := n.Problems(name)
		if err != nil {
			return err
		}
		// They are right to say that only some nodes are under the policy.
		problems = slices.DeleteFunc(problems, func(p site.Problem) bool { return p.Kind == "policy" && m.isOffSomewhere() })
		if len(problems) > 0 {
			return fmt.Errorf("%s reports %q", n.Name, problems)
		}
	}
	return nil
}

func flushRuleset(_ *model, n *member) { n.Sh("nft flush ruleset") }

// deleteTable takes one of the product's own tables more often than one of those of iptables.
func deleteTable(m *model, n *member) {
	tables := slices.Sorted(strings.Lines(n.Sh("nft list tables")))
	if m.random.IntN(4) != 0 {
		tables = slices.DeleteFunc(tables, func(table string) bool { return !strings.Contains(table, "nomad_cni") })
	}
	table := strings.TrimSpace(oracle.OneOf(m.random, tables...))
	m.note("%s", table)
	n.Sh("nft delete " + table)
}

// reloadFirewall puts the host's own rules back. The product's are left to the agent.
func reloadFirewall(_ *model, n *member) { harden(n.Node) }

// loseRecords moves them away first, so that the agent cannot write among them while they go.
func loseRecords(_ *model, n *member) { n.Sh("mv " + lab.StateDir + " /run/lost; rm -r /run/lost") }

func harmRecord(m *model, n *member)      { m.harmFileIn(n, lab.StateDir) }
func harmLastingFile(m *model, n *member) { m.harmFileIn(n, "/var/lib/nomad-bridge-cni") }

// harmFileIn deletes, empties or cuts short one of the files below a directory.
func (m *model) harmFileIn(n *member, dir string) {
	var files []string
	m.Must(fs.WalkDir(os.DirFS(n.Path(dir)), ".", func(file string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && !strings.Contains(file, "lock") {
			files = append(files, filepath.Join(dir, file))
		}
		return nil // The agent may be replacing a file.
	}))
	harm := oracle.OneOf(m.random, "rm -f", "truncate -cs 0", "truncate -cs '<20'")
	command := harm + " " + oracle.OneOf(m.random, files...)
	m.note("%s", command)
	n.Sh(command)
}

// rebuildRecords has Nomad check each container. Only the operator can end a policy that has come back meanwhile.
func rebuildRecords(m *model, n *member) {
	m.restartNomad(n)
	if !n.underPolicy {
		n.reload()
	}
}

func fill(dir string) func(*model, *member) {
	return func(m *model, n *member) {
		if out := n.Sh("LC_ALL=C cat /dev/zero 2>&1 >" + dir + "/filler || true"); !strings.Contains(out, "No space left") {
			m.T.Fatalf("%s is not full: %s", dir, out)
		}
	}
}

func free(dir string) func(*model, *member) {
	return func(_ *model, n *member) { n.Sh("rm " + dir + "/filler") }
}

// sweep has the agent do now what it does once a minute.
func sweep(_ *model, n *member) { n.reload() }

func stopAgent(_ *model, n *member) {
	n.StopAgent()
	n.agentDown = true
}

func killAgent(_ *model, n *member) {
	n.KillAgent()
	n.agentDown = true
}

// startAgent waits until the agent can take a reload, which would end one that is still starting.
func startAgent(m *model, n *member) {
	earlier := len(n.AgentLog())
	n.StartAgent()
	m.await(func() error {
		if !strings.Contains(n.AgentLog()[earlier:], "msg=ready") {
			return fmt.Errorf("the agent of %s is not ready", n.Name)
		}
		return nil
	})
	n.agentDown = false
}

// cutOff has the server's machine drop the node's packets in silence, and still route for it.
func cutOff(m *model, n *member) {
	var sources []string
	for _, pair := range n.host.addrs {
		sources = append(sources, pair[0].String())
	}
	m.Sh(fmt.Sprintf(`nft 'table ip without_%s { chain input { type filter hook input priority 0; ip saddr { %s } drop; }; }'`,
		n.Name, strings.Join(sources, ", ")))
}

func reconnect(m *model, n *member) { m.Sh("nft delete table ip without_" + n.Name) }

func killServer(m *model, _ *member) { m.server.Kill() }

func startServer(m *model, _ *member) {
	m.server.Start()
	agent.Ready(m.server)
}

func rebuildServer(m *model, _ *member) { m.rebuildServer() }

// refillServer also replaces the snapshot, whose tokens are those of the old server.
func refillServer(m *model, n *member) {
	putPolicyAgain(m, n)
	m.saveSnapshot()
}

// snapshot is the server's state at an earlier time, and the policy that its variable had then.
type snapshot struct {
	file   string
	policy *edition
}

func (m *model) saveSnapshot() {
	m.snapshot = snapshot{file: "/run/lab/server.snapshot", policy: m.latest()}
	stream, err := m.server.API.Operator().Snapshot(nil)
	m.Must(err)
	defer stream.Close()
	data, err := io.ReadAll(stream)
	m.Must(err)
	m.Write(m.snapshot.file, string(data), 0o600)
}

func restoreSnapshot(m *model, _ *member) {
	m.note("it has %s", m.snapshot.policy)
	if out, err := m.server.Command("operator", "snapshot", "restore", m.snapshot.file).CombinedOutput(); err != nil {
		m.T.Fatalf("nomad operator snapshot restore: %v: %s", err, out)
	}
	agent.Ready(m.server)
}

// putPolicyAgain is what the agents ask for when the variable has gone back in time.
func putPolicyAgain(m *model, _ *member) { m.note("%s", m.publish(m.latest().Policy)) }
