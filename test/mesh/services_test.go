package mesh

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// TestServicesOnAClusterNetwork follows the packets for a service's address while its instances come and go. An
// idle job registers each instance, at the mapped port of a container that the test has made.
func TestServicesOnAClusterNetwork(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		const anyPort, echoPort = 4711, 7
		f.server.SetPolicy(servicesPolicy, agent.DocumentedPolicy(f.Host, "services.md"))
		token, _, err := f.server.API.ACLTokens().Create(&api.ACLToken{Type: "client", Policies: []string{aclPolicy, servicesPolicy}}, nil)
		f.Must(err)
		f.Write(tokenFile, token.SecretID, 0o600)
		bare := f.Node("bare", site.East, 9)
		agent.Ready(agent.StartClient(f.Host, agent.Config{Machine: bare.Machine, Address: bare.V4(), Interface: "eth0", HCL: agent.ACLOn}, f.server))

		keys := []string{clusterKey(dualStack), `"builtin": true`, `"services": {"upstreams": ["127.0.0.1:5353"]}`}
		network := f.Network(name, keys...)
		local := f.Network("local", `"builtin": true`, `"bridge": "local0"`, `"subnets": ["10.9.0.0/24"]`, keys[2])
		a, b := f.node("a", site.East, 1), f.node("b", site.West, 2)
		site.Join(name, a, b)
		client := a.Add(network, a.Container("client").As("default/client"))
		outsider := a.Add(local, a.Container("outsider"))
		a.Add(network, a.Container("near", 8080).As("default/api"))
		far := b.Container("far", 8080).As("default/api")
		far.Mappings = append(far.Mappings, lab.Mapping{HostPort: 8007, ContainerPort: echoPort, Protocol: "tcp"})
		b.Add(network, far)
		f.serveEcho(far.Netns, echoPort)

		advertise := func(job, addr, port, service string) {
			f.server.Submit(agent.Advertising(job, net.JoinHostPort(addr, port), service))
		}
		advertise("far", b.V4(), "8080", "api")
		advertise("far6", b.V6(), "8080", "api6")
		advertise("echo", b.V4(), "8007", "echo")
		addrOf := func(service string) string { return a.AwaitStates(service, "unwatched").Addresses[0] }
		addr, addr6, echo := addrOf("api"), addrOf("api6"), addrOf("echo")
		equal(t, "the address on another node", b.AwaitStates("api", "unwatched").Addresses[0], addr)

		t.Log("An instance at a peer's mapped port sees its real client. One with no route there takes the port.")
		agent.Wait(f.Host, func() error {
			return errors.Join(client.ReachAsItself(addr, anyPort, "far"), client.ReachAsItself(addr6, anyPort, "far"))
		})
		a.Reaches(addr, anyPort, "far")
		outsider.Reaches(addr, anyPort, "far")

		t.Log("A steady UDP sender follows the instances, and a TCP connection stays where it is.")
		stream, err := client.Dial(lab.TCP, echo, anyPort, 10*time.Second)
		f.Must(err)
		f.Must(echoes(stream))
		flow, err := client.Dial(lab.UDP, addr, anyPort, time.Second)
		f.Must(err)
		awaitFlow := func(want string) {
			t.Helper()
			agent.Wait(f.Host, func() error {
				answer, err := lab.Exchange(flow, 300*time.Millisecond)
				isRefused := err != nil && strings.Contains(err.Error(), "refused")
				if answer.Server != want || (want == "" && !isRefused) {
					return errors.Join(fmt.Errorf("the flow reaches %q, want %q", answer.Server, want), err)
				}
				return nil
			})
		}
		awaitFlow("far")
		advertise("near", a.V4(), "8080", "api")
		a.AwaitStates("api", "unwatched", "unwatched")
		f.server.StopJob("far")
		awaitFlow("near")
		f.server.StopJob("near")
		f.server.StopJob("echo")
		awaitFlow("")
		a.AwaitStates("echo")
		f.Must(echoes(stream))
		advertise("again", b.V4(), "8080", "api")
		awaitFlow("far")
		equal(t, "the address after a time with no instance", addrOf("api"), addr)

		t.Log("The port passes to another container, with no word from Nomad.")
		b.Del(network, far)
		next := b.Add(network, b.Container("next", 8080).As("default/api"))
		awaitFlow("next")

		t.Log("A policy judges both ends by job, and a flush is mended.")
		f.WritePolicy(`{"version": 1, "rules": [{"name": "api", "select": {"namespace": "default", "job": "api"},
			"ingress": [{"from": [{"namespace": "default", "job": "client"}], "ports": ["80"]}]}]}`)
		network = f.Network(name, append(keys, lab.PolicyKey)...)
		a.Run(site.Plugin, "policy", "apply")
		b.Run(site.Plugin, "policy", "apply")
		stranger := a.Add(network, a.Container("stranger").As("default/stranger"))
		a.Sh("nft flush ruleset")
		agent.Wait(f.Host, func() error { return client.ReachAsItself(addr, anyPort, "next") })
		stranger.Misses(addr, anyPort)
		outsider.Misses(addr, anyPort)

		t.Log("A limit on egress goes by the instance too, and a listed name opens nothing in the cluster.")
		f.limitsEgressAcrossNodes(network, a, b, next)

		t.Log("Without the key, no address is left to lead to a former instance.")
		f.Network(name, keys[0], keys[1], lab.PolicyKey)
		f.Must(os.Remove(local.File))
		a.ReloadAgent()
		awaitFlow("")
	})
}

// serveEcho takes one TCP connection, and sends back what it gets.
func (f *fixture) serveEcho(n *lab.Netns, port int) {
	var listener net.Listener
	f.Must(n.Do(func() (err error) {
		listener, err = new(net.ListenConfig).Listen(f.T.Context(), "tcp4", fmt.Sprint(":", port))
		return err
	}))
	go func() {
		if conn, err := listener.Accept(); err == nil {
			_, _ = io.Copy(conn, conn)
		}
	}()
}

func echoes(conn net.Conn) error {
	_ = conn.SetDeadline(time.Now().Add(10 * time.Second))
	_, writeErr := conn.Write([]byte("?"))
	_, readErr := conn.Read(make([]byte, 1))
	return errors.Join(writeErr, readErr)
}
