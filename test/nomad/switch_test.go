package nomad

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// Each allocation is named for the plugins at its ADD and at its DEL.
func TestSwitchingDropInOnAndOff(t *testing.T) {
	onHost(t, func(n *node) {
		// Nomad 1.6.3 stops fingerprinting at an empty directory, as that for Shadow is.
		n.Path = n.Path[1:]
		n.start()
		versions := n.pluginVersions()
		stockToStock, stockToOurs := n.underTraffic("stock-to-stock"), n.underTraffic("stock-to-ours")
		equal(n, "attachments on record under stock", len(n.attachments()), 0)

		n.client.CNIPath = n.installDropIn()
		n.client.Stop()
		n.resume(stockToStock.alloc, stockToOurs.alloc)
		oursToStock := n.underTraffic("ours-to-stock")
		n.serves(oursToStock.alloc)
		if n.sendsCheck() {
			n.serves(stockToStock.alloc, stockToOurs.alloc)
			// Only with its ports on record is it mended after a flush.
			record := n.Sh("cat " + lab.StateDir + "/attachments/" + stockToOurs.alloc.ID + "@eth0.json")
			equal(n, "CHECK took over the ports", strings.Contains(record, fmt.Sprintf(`"hostPort":%d`, hostPort(stockToOurs.alloc, "ask").Value)), true)
			n.constrained(oursToStock.alloc.Job)
		}
		if now := n.pluginVersions(); !maps.Equal(now, versions) {
			n.T.Errorf("the links changed the fingerprints from %v to %v", versions, now)
		}
		stockToOurs.end()
		n.stop(stockToOurs.alloc.JobID)

		n.operate("drop-in remove " + dropInDir)
		equal(n, "attachments on record after the handover", len(n.attachments()), 0)
		n.client.CNIPath = n.Path
		n.client.Stop()
		n.resume(stockToStock.alloc, oursToStock.alloc)
		stockToStock.end()
		oursToStock.end()

		n.clean()
		agent.AwaitGone(n.Host, `NOMAD-CNI-.* -[sd] 172\.26\.64\.0/20`)
	})
}

// pluginVersions returns the node's fingerprints of the plugins of bridge mode.
func (n *node) pluginVersions() map[string]string {
	n.T.Helper()
	attributes, versions := n.info().Attributes, map[string]string{}
	for _, plugin := range []string{"loopback", "bridge", "host-local", "firewall", "portmap"} {
		versions[plugin] = attributes["plugins.cni.version."+plugin]
		if !strings.HasPrefix(versions[plugin], "v") {
			n.T.Errorf("Nomad takes %q for the release of %s", versions[plugin], plugin)
		}
	}
	return versions
}

// constrained fails the test unless Nomad has made a job depend on the version of
// each plugin that is now a link, so that its placement proves them satisfied.
func (n *node) constrained(job *api.Job) {
	n.T.Helper()
	for _, plugin := range []string{"loopback", "bridge", "firewall", "portmap"} {
		if !slices.ContainsFunc(job.TaskGroups[0].Constraints, func(c *api.Constraint) bool {
			return strings.Contains(c.LTarget, "plugins.cni.version."+plugin)
		}) {
			n.T.Errorf("%s has no constraint on the version of %s", *job.ID, plugin)
		}
	}
}

// traffic is a steady load on an allocation in bridge mode.
type traffic struct {
	alloc *api.Allocation
	// end stops the load, and fails the test if any of it was lost.
	end func()
}

// underTraffic runs a job and keeps asking: on new TCP and UDP flows, in from the
// LAN and out to the far network, and on one TCP connection that stays open.
// No datagram is sent twice, so a gap in the rules shows.
func (n *node) underTraffic(id string) traffic {
	n.T.Helper()
	const echoPort = 7
	job := agent.Job(id, string(bridge), 1)
	job.TaskGroups[0].Networks[0].DynamicPorts = []api.Port{{Label: "ask", To: lab.Port}, {Label: "echo", To: echoPort}}
	alloc := n.run(job)[0]
	inside := n.client.Netns(alloc.ID)
	inside.Serve(lab.Port)
	echo, hangUp := n.openEcho(inside, echoPort, hostPort(alloc, "echo").Value)
	probe := func() error {
		return errors.Join(n.LAN.Reach(lab.HostV4, hostPort(alloc, "ask").Value, alloc.ID), inside.Reach(lab.FarV4, lab.Port, "far"), echo())
	}
	n.Must(probe())

	ctx, cancel := context.WithCancel(n.T.Context())
	var probing sync.WaitGroup
	var lost error
	rounds := 0
	probing.Go(func() {
		for ; ctx.Err() == nil && lost == nil; time.Sleep(5 * time.Millisecond) {
			if err := probe(); err != nil {
				lost = fmt.Errorf("%s lost traffic at %s: %w", id, time.Now().Format(time.StampMilli), err)
			}
			rounds++
		}
	})
	return traffic{alloc, func() {
		n.T.Helper()
		cancel()
		probing.Wait()
		n.Must(errors.Join(lost, probe()))
		n.T.Logf("%s: %d rounds of probes, none lost", id, rounds)
		// Nomad answers a failed CHECK with a new namespace, which has no such server.
		equal(n, "the address of "+id, n.current(alloc).NetworkStatus.Address, alloc.NetworkStatus.Address)
		n.client.Netns(alloc.ID).Reaches("127.0.0.1", lab.Port, alloc.ID)
		hangUp()
		inside.StopServing()
	}}
}

// openEcho connects from the LAN, through a host port, to an echo server that it
// starts in a namespace.
func (n *node) openEcho(inside *lab.Netns, port, mapped int) (exchange func() error, hangUp func()) {
	n.T.Helper()
	const patience = 20 * time.Second
	var listener net.Listener
	n.Must(inside.Do(func() (err error) {
		listener, err = (&net.ListenConfig{}).Listen(n.T.Context(), "tcp4", fmt.Sprint(":", port))
		return err
	}))
	defer listener.Close()
	conn, err := n.LAN.Dial(lab.TCP, lab.HostV4, mapped, patience)
	n.Must(err)
	n.Must(listener.(*net.TCPListener).SetDeadline(time.Now().Add(patience)))
	accepted, err := listener.Accept()
	n.Must(err)
	go func() {
		defer accepted.Close()
		_, _ = io.Copy(accepted, accepted) // until the client resets it
	}()
	return func() error {
		_ = conn.SetDeadline(time.Now().Add(patience))
		_, err := conn.Write([]byte{0})
		if err == nil {
			_, err = conn.Read(make([]byte, 1))
		}
		return err
	}, func() { _ = conn.Close() }
}
