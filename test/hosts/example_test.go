package hosts

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

const (
	// exampleImage is the one that the example's jobs name. It is made here from the distribution's BusyBox.
	exampleImage = "busybox:1.37"
	examplePort  = 8080
	// examplePage is what the proxy answers, less the API's version.
	examplePage = "In stock: 42 apples, says API version "
)

// example is the application of examples/, started as its README says. It has two Nomad clients with Docker, on
// different LANs, and ACLs are on. The sandbox's own host is the router between them, and runs the server.
type example struct {
	*host
	server *agent.Agent
	nodes  []*exampleNode
}

type exampleNode struct {
	*site.Node
	client *agent.Agent
}

// onExample runs body once the application answers on both nodes.
func onExample(t *testing.T, body func(x *example)) {
	t.Helper()
	agent.Need(t)
	if !lab.IsolateWithCgroups(t) {
		return
	}
	x := &example{host: newUnconnectedHost(t, lab.IPTablesNFT)}
	lans := site.New(x.Host)
	x.server = agent.StartServer(x.Host, agent.Config{Address: site.East.V4(site.Router), HCL: agent.ACLOn + agent.Patient})
	if !x.server.AtLeast(1, 10) {
		t.Skip("the example's policy needs a Nomad that tells plugins whose container it is")
	}
	for i, lan := range []site.LAN{site.East, site.West} {
		n := &exampleNode{Node: lans.Node(fmt.Sprint("node", i+1), lan, i+1)}
		n.Sh("mount -t cgroup2 cgroup2 /sys/fs/cgroup; mkdir -p /etc/nomad-bridge-cni; mount -t tmpfs tmpfs /etc/nomad-bridge-cni")
		x.Start(n.Command("dockerd", "--host", "unix://"+dockerSocket, "--storage-driver", "vfs", "--log-level", "warn"))
		x.nodes = append(x.nodes, n)
	}
	agent.BootstrapACL(x.server)
	agent.Ready(x.server)
	x.nomad("namespace", "apply", "shop")
	x.nomad("var", "put", "-force", "network/policy", "policy=@"+examplePath("policy.json"))
	token := x.server.TokenWith("network-agent", x.shipped("agent-acl.hcl"))
	for _, n := range x.nodes {
		x.setUp(n, token)
	}
	agent.Ready(x.nodes[0].client, x.nodes[1].client)
	site.Converge("mesh", x.nodes[0].Node, x.nodes[1].Node)

	for _, tier := range []string{"db", "api", "web", "proxy"} {
		x.nomad("job", "run", "-detach", examplePath(tier+".nomad.hcl"))
	}
	for _, n := range x.nodes {
		n.AwaitStates("db.shop", "ready")
		n.AwaitStates("api.shop", "ready", "ready")
		n.AwaitStates("web.shop", "ready", "ready")
		x.await(func() error { return x.visit(n) })
	}
	body(x)
}

func (x *example) setUp(n *exampleNode, token string) {
	x.T.Helper()
	x.await(func() error { _, err := n.Try("docker info"); return err })
	x.Write("/run/lab/pause", "#!/bin/sh\n"+idle[2]+"\n", 0o755)
	n.Sh(fmt.Sprintf(`tar -c -C %[1]s . -C /run/lab pause | docker import --change 'CMD ["/pause"]' - %[2]s; docker tag %[2]s %[3]s`,
		rootfs, exampleImage, agent.PauseImage))
	x.Write(n.Path("/etc/nomad-bridge-cni/token"), token, 0o600)
	n.client = agent.StartClient(x.Host, agent.Config{
		Name: n.Name, Machine: n.Machine, Address: n.V4(), Interface: "eth0", Docker: dockerSocket, HCL: agent.ACLOn,
		Conflists: []string{x.shipped("mesh.conflist")},
	}, x.server)
	n.ConfDir = n.client.ConfDir()
	n.StartAgent()
}

func examplePath(name string) string { return filepath.Join(lab.Root(), "examples", name) }

func (x *example) shipped(name string) string {
	x.T.Helper()
	text, err := os.ReadFile(examplePath(name))
	x.Must(err)
	return string(text)
}

// nomad runs that command with the management token.
func (x *example) nomad(args ...string) {
	x.T.Helper()
	if out, err := x.server.Command(args...).CombinedOutput(); err != nil {
		x.T.Fatalf("nomad %q: %v:\n%s", args, err, out)
	}
}

// visit asks a node's proxy for the page, which takes every tier.
func (x *example) visit(n *exampleNode) error {
	status, page, err := x.Get(fmt.Sprint(n.V4(), ":", examplePort), "/")
	if err == nil && !strings.HasPrefix(page, examplePage) {
		err = fmt.Errorf("the proxy of %s answers %d: %q", n.Name, status, page)
	}
	return err
}

// task is one of the application's containers.
type task struct {
	node *exampleNode
	// container is its name in Docker, and dir is its /local.
	container, dir string
	alloc, addr    string
}

// tasks waits until a job has so many, and returns them.
func (x *example) tasks(job string, count int) (tasks []task) {
	x.T.Helper()
	for _, alloc := range x.server.Running(job, count) {
		for _, n := range x.nodes {
			if n.Name == alloc.NodeName {
				tasks = append(tasks, task{
					node: n, container: job + "-" + alloc.ID, dir: filepath.Join(n.client.Dir, "data", "alloc", alloc.ID, job, "local"),
					alloc: alloc.ID, addr: alloc.NetworkStatus.Address,
				})
			}
		}
	}
	return tasks
}

// try runs a shell command in the container.
func (t task) try(command string) (string, error) {
	out, err := t.node.Command("docker", "exec", t.container, "sh", "-c", command).CombinedOutput()
	return string(out), err
}
