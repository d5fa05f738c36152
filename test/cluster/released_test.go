package cluster

import (
	"encoding/json"
	"errors"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

var releasedLeases = flag.String("released-leases", "", "name of the testdata directories that TestWriteReleasedLeases creates, such as v1")

// TestWriteReleasedLeases has the released binary take leases from a real server,
// and keeps its variables and its journal as fixtures of the cluster IPAM. It is
// run by `make released-leases`. Without the flag it only proves that it works.
func TestWriteReleasedLeases(t *testing.T) {
	if !agent.Isolate(t) {
		return
	}
	poolFixture, journalFixture := "/run/lab/pool", "/run/lab/journal"
	if *releasedLeases != "" {
		packages := filepath.Join(lab.Root(), "internal", "feature", "clusteripam")
		poolFixture = filepath.Join(packages, "pool", "testdata", *releasedLeases)
		journalFixture = filepath.Join(packages, "testdata", *releasedLeases)
	}
	for _, dir := range []string{poolFixture, journalFixture} {
		if _, err := os.Stat(dir); err == nil {
			t.Skipf("%s exists", dir)
		}
	}
	s := newSite(t)
	s.InstallRelease()
	node, _ := s.machine("node-a", 11)
	server := s.server(agent.Config{})
	agent.Ready(agent.StartClient(s.Host, agent.Config{HCL: agent.ACLOn}, server))
	job := agent.Job("shop", "host", 1)
	job.Meta = map[string]string{"cni_ip_name": "db"}
	server.Submit(job)

	// A variable's path is made differently for a name with a dot, and for a long one.
	r := s.relay(server)
	lan := s.stock("lan.prod", r.key, `"ranges": [
		[{"subnet": "192.0.2.0/24", "rangeStart": "192.0.2.124", "rangeEnd": "192.0.2.129"}],
		[{"subnet": "2001:db8:1::/64", "rangeStart": "2001:db8:1::100", "rangeEnd": "2001:db8:1::110"}]]`)
	long := s.stock(strings.Repeat("long-", 12)+"name", ranges4(100))
	command := func(command string, n *lab.Network, id, args string) *exec.Cmd {
		local := n.Call(command, nil).Setenv("CNI_ARGS", args).
			Setenv("CNI_CONTAINERID", id).Setenv("CNI_IFNAME", "eth0").Setenv("CNI_NETNS", "/run/netns/"+id).Cmd()
		cmd := node.Command(filepath.Join(lab.InstallDir, "nomad-cluster-ipam"))
		cmd.Stdin, cmd.Env = local.Stdin, local.Env
		return cmd
	}
	run := func(cmd *exec.Cmd) {
		t.Helper()
		_, err := lab.Output(cmd)
		s.Must(err)
	}

	run(command("ADD", long, "plain", ""))
	// These four fill the block that ends at .127.
	run(command("ADD", lan, "plain", "IP=192.0.2.124"))
	run(command("ADD", lan, "cache", "IP=192.0.2.125;IP_NAME=cache;NOMAD_NAMESPACE=prod"))
	run(command("ADD", lan, "offline", "IP=192.0.2.126"))
	run(command("ADD", lan, server.Running("shop", 1)[0].ID, "IP=192.0.2.127"))
	// The name keeps its addresses. A DEL has little time, so it may leave that to the next.
	s.Eventually(func() error {
		run(command("DEL", lan, "cache", ""))
		_, err := node.Try(`test -z "$(ls /var/lib/cni/networks/lan.prod@cluster/withdrawn)"`)
		return err
	})

	r.set(holdWrites)
	kill := s.Start(command("ADD", lan, "killed", "IP=192.0.2.128"))
	s.Eventually(func() error {
		r.mutex.Lock()
		defer r.mutex.Unlock()
		if len(r.held) == 0 {
			return errors.New("the ADD has not begun to write")
		}
		return nil
	})
	kill()
	r.set(silence)
	run(command("DEL", lan, "offline", ""))

	journal := node.Path("/var/lib/cni/networks/lan.prod@cluster")
	s.contains(s.Sh("cat "+journal+"/live/*"), `"container":"plain"`, `"container":"killed"`, `"job":"default/shop"`)
	s.contains(s.Sh("cat "+journal+"/withdrawn/*"), `"container":"offline"`)
	variables := s.variables(server)
	s.contains(string(variables), "/blocks/", "/names/", "/full")
	if !t.Failed() {
		s.Must(os.CopyFS(journalFixture, os.DirFS(journal)))
		s.Write(filepath.Join(poolFixture, "variables.json"), string(variables)+"\n", 0o644)
	}
}

// variables returns a JSON object of every variable's items and index, by path.
func (s *site) variables(server *agent.Agent) []byte {
	type variable struct {
		Items api.VariableItems
		Index uint64
	}
	list, _, err := server.API.Variables().List(nil)
	s.Must(err)
	all := map[string]variable{}
	for _, listed := range list {
		v, _, err := server.API.Variables().Read(listed.Path, nil)
		s.Must(err)
		all[v.Path] = variable{v.Items, v.ModifyIndex}
	}
	data, err := json.MarshalIndent(all, "", "  ")
	s.Must(err)
	return data
}
