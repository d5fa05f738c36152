package mesh

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

const draftFile = "/run/lab/draft.json"

// toolSite is two nodes under a policy from a variable, and a laptop. The server has ACLs and mutual TLS, and each
// token has a documented policy.
type toolSite struct {
	*fixture
	network *lab.Network
	a, b    *site.Node
	// db runs on a, and the others on b.
	db, api, web             *lab.Container
	reader, pusher, releaser site.Tool
	readerToken              string
}

func newToolSite(t *testing.T) *toolSite {
	t.Helper()
	s := &toolSite{fixture: &fixture{Site: site.New(lab.NewHost(t, lab.NFTables))}}
	agent.MakeCertificates(s.Host)
	s.server = agent.StartServer(s.Host, agent.Config{Address: site.East.V4(site.Router), HCL: agent.ACLOn}.WithTLS("server"))
	authorize(s.Host, s.server)

	policies := agent.DocumentedPolicies(s.Host, "tool.md")
	s.readerToken = s.server.TokenWith("reader", policies[0])
	s.server.SetPolicy("pusher", policies[1])
	pusher, _, err := s.server.API.ACLTokens().Create(&api.ACLToken{Type: "client", Policies: []string{"reader", "pusher"}}, nil)
	s.Must(err)
	s.Write("/run/lab/answerer", s.server.TokenWith("answerer", policies[2]), 0o600)
	s.reader = site.Tool{Host: s.Host, Machine: s.Node("laptop", site.West, 99).Machine, Env: []string{
		"NOMAD_ADDR=" + secureAddress, "NOMAD_TOKEN=" + s.readerToken, "NOMAD_TLS_SERVER_NAME=" + serverName,
		"NOMAD_CACERT=" + agent.CAFile, "NOMAD_CLIENT_CERT=" + agent.CertFile, "NOMAD_CLIENT_KEY=" + agent.KeyFile,
	}}
	s.pusher = s.reader.With("NOMAD_TOKEN=" + pusher.SecretID)
	s.releaser = s.reader.With("NOMAD_TOKEN=" + s.Sh("cat "+tokenFile))

	s.network = s.Network(name, clusterKey(site.Range4, secureWay, sharedByVar), ownFileKey, `"builtin": true`)
	return s
}

const (
	secureAddress = "https://192.0.2.254:4646"
	serverName    = "server.global.nomad"
)

var secureWay = fmt.Sprintf(`"nomad": {"address": %q, "tokenFile": %q, "tls": {"caFile": %q, "certFile": %q, "keyFile": %q, "serverName": %q}}`,
	secureAddress, tokenFile, agent.CAFile, agent.CertFile, agent.KeyFile, serverName)

func (s *toolSite) draft(text string) string {
	s.Write(draftFile, text, 0o644)
	return draftFile
}

func (s *toolSite) storedPolicy() string {
	v, _, err := s.server.API.Variables().Read(policyVariable, nil)
	s.Must(err)
	return v.Items["policy"]
}

// unanswered is a member of each document.
type unanswered []struct{ Name, Client, Reason string }

type toolStatus struct {
	Nodes []struct {
		Name, Release, Client string
		Containers            int
		Policies              []struct{ Network, Variable, Revision, Mode string }
		Findings              []site.Finding
	}
	Unanswered unanswered
}

func TestTool(t *testing.T) {
	if !agent.Isolate(t) {
		return
	}
	s := newToolSite(t)
	s.beforeAnyNode()
	s.a, s.b = s.node("a", site.East, 1), s.node("b", site.West, 2)
	s.a.Configure(s.network)
	s.b.Configure(s.network)
	site.Join(name, s.a, s.b)
	s.db = s.a.Add(s.network, s.a.Container("db", 8080).As("prod/db"))
	s.api = s.b.Add(s.network, s.b.Container("api").As("prod/api"))
	s.web = s.b.Add(s.network, s.b.Container("web").As("prod/web"))
	s.awaitConnected(s.db, s.api, s.web)

	s.refusesWrongSettings()
	s.readerChangesNothing()
	s.pushesOnlyWhenItShould()
	s.pushes()
	s.explains()
	s.showsStatus()
	s.namesWhoIsMissing()
}

// beforeAnyNode stores the first policy. Nothing passes for an all-clear meanwhile.
func (s *toolSite) beforeAnyNode() {
	file := s.draft(openPolicy)
	for _, args := range []string{"status", "policy graph", "policy drops", "policy check " + file, "policy push --dry-run " + file} {
		contains(s.T, s.pusher.Exits(1, strings.Fields(args+" --wait 10ms")...).String(), "no node has answered")
	}
	contains(s.T, s.reader.Exits(1, "nodes").String(), "found no cluster network")
	contains(s.T, s.reader.With("NOMAD_TOKEN=").Exits(0, "policy", "check", "--offline", file).String(), "is valid")

	run := s.pusher.Exits(1, "policy", "push", "--yes", "--variable", policyVariable, "--wait", "10ms", file)
	contains(s.T, run.String(), "it is not known who would lose", "no node is known to enforce it")
	equal(s.T, "the stored policy", s.storedPolicy(), openPolicy)
}

func (s *toolSite) refusesWrongSettings() {
	for variable, phrase := range map[string]string{
		"NOMAD_TOKEN=":                        "NOMAD_TOKEN",
		"NOMAD_CACERT=":                       "NOMAD_CACERT",
		"NOMAD_TLS_SERVER_NAME=other.example": "NOMAD_TLS_SERVER_NAME",
		"NOMAD_ADDR=http://192.0.2.254:4646":  "NOMAD_ADDR",
		"NOMAD_ADDR=192.0.2.254:4646":         "NOMAD_ADDR: want a URL",
		"NOMAD_CLIENT_KEY=/run/lab/none":      "must name PEM files",
	} {
		run := s.reader.With(variable).Try("status")
		if contains(s.T, run.Stderr, phrase); run.Status == 0 || run.Stdout != "" {
			s.T.Errorf("with %s: exit status %d:\n%s", variable, run.Status, run)
		}
	}
	// The flags are spelled as the nomad command has them, and override the environment.
	flagged := s.reader.With("NOMAD_TOKEN=wrong", "NOMAD_CACERT=/run/lab/none")
	run := flagged.Exits(0, "nodes", "-token="+s.readerToken, "-ca-cert", agent.CAFile, "--ask")
	contains(s.T, run.String(), fmt.Sprint(s.a.Subnets(name)[0], " ", s.a.V4()), fmt.Sprint(s.b.Subnets(name)[0], " ", s.b.V4()))
	equal(s.T, "the agents that answer", strings.Count(run.Stdout, "answers"), 2)
}

func (s *toolSite) readerChangesNothing() {
	list, _, err := s.server.API.Variables().List(nil)
	s.Must(err)
	var writable []string
	for _, v := range list {
		_, _, err := s.server.API.Variables().CheckedUpdate(
			&api.Variable{Path: v.Path, Items: api.VariableItems{"a": "b"}, ModifyIndex: 1}, &api.WriteOptions{AuthToken: s.readerToken})
		if !strings.Contains(fmt.Sprint(err), "403") {
			writable = append(writable, v.Path)
		}
	}
	equal(s.T, "what a reader may write", fmt.Sprint(writable), "[nomad-bridge-cni/_tool/question]")
	if !slices.ContainsFunc(list, func(v *api.VariableMetadata) bool { return strings.Contains(v.Path, "/_tool/answers/") }) {
		s.T.Error("no answer was among the variables")
	}
	contains(s.T, s.reader.Exits(1, "policy", "push", "--yes", s.draft(onlyAPI)).String(), "NOMAD_TOKEN", `"write"`)
	contains(s.T, s.reader.Exits(1, "release", "b").String(), "NOMAD_TOKEN", `"write"`)
}

func (s *toolSite) pushesOnlyWhenItShould() {
	contains(s.T, s.pusher.Exits(2, "policy", "push", "--yes", s.draft(`{"version": 1, "rule": []}`)).String(), draftFile+":1:")
	contains(s.T, s.pusher.Exits(2, "policy", "push", "--yes", s.draft(onlyAPI+strings.Repeat(" ", 64<<10))).String(), "too long")
	typo := s.draft(strings.Replace(onlyAPI, `"api"`, `"apu"`, 1))
	contains(s.T, s.reader.Exits(0, "policy", "push", "--dry-run", typo).String(),
		"loses prod/api/main prod/db/main any port", `nothing running in the cluster matches namespace "prod", job "apu"`)
	contains(s.T, s.reader.Exits(0, "policy", "check", typo).String(), `job "apu"`)
	contains(s.T, s.pusher.Exits(2, "policy", "push", typo).String(), "--yes")
	equal(s.T, "the stored policy", s.storedPolicy(), openPolicy)

	contains(s.T, s.replyToPush(typo, "n", func() {}), "nothing was pushed")
	rival := openPolicy + "\n"
	contains(s.T, s.replyToPush(typo, "y", func() { s.setPolicy(rival, s.a, s.b) }), "somebody has changed "+policyVariable)
	equal(s.T, "the stored policy", s.storedPolicy(), rival)
}

// replyToPush does something while a push waits for its reply. It returns what the push then says, which must fail.
func (s *toolSite) replyToPush(file, reply string, meanwhile func()) string {
	cmd := s.pusher.Command("policy", "push", file)
	stdin, err := cmd.StdinPipe()
	s.Must(err)
	pipe, err := cmd.StderrPipe()
	s.Must(err)
	s.Must(cmd.Start())
	stderr := bufio.NewReader(pipe)
	_, err = stderr.ReadString('?')
	s.Must(err)
	meanwhile()
	fmt.Fprintln(stdin, reply)
	rest, _ := io.ReadAll(stderr)
	if cmd.Wait() == nil {
		s.T.Errorf("the push has succeeded after %q", reply)
	}
	return string(rest)
}

// pushes looks at the traffic as soon as the command has returned.
func (s *toolSite) pushes() {
	kept, ended := s.connect(s.api, s.db, 6000), s.connect(s.web, s.db, 6001)
	type path struct{ From, To string }
	report := site.ToolJSON[struct {
		Change    struct{ Lost, Broken []path }
		Written   bool
		Enforcing int
	}](s.pusher, 0, "policy", "push", "--yes", s.draft(onlyAPI))
	s.web.Misses(s.db.IP(), lab.Port)
	if ended() == nil {
		s.T.Error("the forbidden connection still works")
	}
	s.Must(kept())
	closed := path{"prod/web/main", "prod/db/main"}
	if !report.Written || report.Enforcing != 2 || !slices.Contains(report.Change.Lost, closed) || !slices.Contains(report.Change.Broken, closed) {
		s.T.Errorf("the report is %+v", report)
	}
}

func (s *toolSite) explains() {
	type explanation struct {
		Answers []struct {
			From, To, Port, Egress, Ingress, Path string
			Allowed                               bool
		}
	}
	outsider := site.West.V4(99)
	s.draft(`{"version": 1}`)
	for args, allowed := range map[string]bool{
		"prod/api prod/db 80/tcp":                                    true,
		"prod/web prod/db 80/tcp":                                    false,
		s.web.IP() + " " + s.a.V4() + " 8080/tcp":                    false,
		outsider + " prod/db 80/tcp --file " + draftFile:             true,
		outsider + " " + s.db.IP() + " 5432/tcp --file " + draftFile: false, // The node's own rules drop that.
	} {
		command := strings.Fields("policy explain " + args)
		got := site.ToolJSON[explanation](s.reader, 0, command...)
		onNode := site.ProgramJSON[explanation](s.a, site.Plugin, command...)
		equal(s.T, args+", beside the node's own answer", fmt.Sprint(got), fmt.Sprint(onNode))
		if len(got.Answers) != 1 || got.Answers[0].Allowed != allowed {
			s.T.Errorf("%s: %+v", args, got)
		}
	}
	contains(s.T, s.reader.Exits(0, "policy", "graph", "--format", "dot").String(), `"prod/db/main"`, `"prod/web/main"`)
	contains(s.T, s.reader.Exits(0, "flows").String(), "prod/api/main prod/db/main 6000/tcp 1 ")
	contains(s.T, s.reader.Exits(1, "services").String(), "no node that has answered has services")
	contains(s.T, s.reader.Exits(0, "policy", "drops").String(), "prod/web/main", "prod/db/main")
}

func (s *toolSite) showsStatus() {
	revision := s.Sh("sha256sum " + s.draft(onlyAPI))[:12]
	contains(s.T, s.reader.Exits(0, "status").String(), "healthy "+revision+" enforce 1", "healthy "+revision+" enforce 2")

	// The nodes keep the last good policy, and the tool goes by that.
	s.put(policyVariable, map[string]string{"policy": "{"})
	contains(s.T, s.reader.Exits(1, "status").String(), "error policy-outdated on a, b", "the revision in force is "+revision)
	contains(s.T, s.pusher.Exits(0, "policy", "push", "--yes", s.draft(openPolicy)).String(),
		"gains prod/web/main prod/db/main any port", "is in force on every node: 2")
	s.web.Reaches(s.db.IP(), lab.Port, s.db.ID)
}

func (s *toolSite) namesWhoIsMissing() {
	// One node is of the last release. Another has the plugin and a Nomad client, but no cluster network, and at first no agent.
	old, lone := s.node("old", site.East, 3), s.node("lone", site.East, 4)
	lone.Configure(s.Network("apps"))
	client := agent.StartClient(s.Host, agent.Config{
		Name: lone.Name, Machine: lone.Machine, Address: lone.V4(), HCL: agent.ACLOn,
		CNIPath: []string{lab.BinDir()}, // Nomad 1.6 tells of no plugin if cni_path has several directories.
	}.WithTLS("client"), s.server)
	client.UseToken(s.server.Token)
	old.Configure(s.Network("legacy", clusterKey(site.Range4, secureWay)))
	old.InstallRelease()
	site.Join("legacy", old)
	agent.Ready(client)
	missing := s.awaitMissing("lone old", "status")
	contains(s.T, fmt.Sprint(missing), client.NodeID(), "release 1.1.0")

	lone.StartAgent("--nomad-address", client.URL(), "--nomad-token-file", "/run/lab/answerer",
		"--nomad-ca-file", agent.CAFile, "--nomad-cert-file", agent.CertFile, "--nomad-key-file", agent.KeyFile)
	status := site.ToolJSON[toolStatus](s.reader, 1, "status")
	if len(status.Nodes) != 3 || status.Nodes[2].Client != client.NodeID() || len(status.Unanswered) != 1 {
		s.T.Errorf("with an agent on lone: %+v", status)
	}
	contains(s.T, s.pusher.Exits(1, "policy", "push", "--yes", s.draft(onlyAPI)).String(),
		"in force on the nodes that have answered: 2", "1 node (old)", "release 1.1.0")

	contains(s.T, s.releaser.Exits(1, "release", "old").String(), "answers, and would claim its subnet again")
	old.StopAgent()
	s.awaitMissing("old", "nodes", "--ask")
	contains(s.T, s.releaser.Exits(0, "release", "old").String(), fmt.Sprintf("released %v", old.Subnets("legacy")))
	s.reader.Exits(0, "policy", "graph")
	s.b.StopAgent()
	s.awaitMissing("b", "policy", "graph")
}

// awaitMissing runs a command with little patience, until it names just these nodes.
func (s *toolSite) awaitMissing(want string, args ...string) (missing unanswered) {
	s.T.Helper()
	agent.Wait(s.Host, func() error {
		var document struct{ Unanswered unanswered }
		run := s.reader.Try(append(args, "--wait", "1s", "--json")...)
		_ = json.Unmarshal([]byte(run.Stdout), &document) // There is none if no node has been quick enough.
		var names []string
		for _, u := range document.Unanswered {
			names = append(names, u.Name)
		}
		if strings.Join(names, " ") != want || run.Status != 1 {
			return fmt.Errorf("%q has exited %d, and is to name %s:\n%s", args, run.Status, want, run)
		}
		missing = document.Unanswered
		return nil
	})
	return missing
}
