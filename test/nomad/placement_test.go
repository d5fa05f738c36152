package nomad

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// The client's network_interface is an overlay's tun device (nomad#7761). One
// client serves both modes.
func TestTwoGroupsBehindTun(t *testing.T) {
	const hostIP, peerIP = "100.64.0.1", "100.64.0.2"
	onHost(t, func(n *node) {
		peer := n.NewNetns("peer")
		here, there := n.Tun("tun0"), peer.Tun("tun0")
		go lab.Relay(here, there)
		go lab.Relay(there, here)
		n.Sh("ip addr add " + hostIP + "/24 dev tun0; ip link set tun0 mtu 1300 up")
		peer.Sh("ip addr add " + peerIP + "/24 dev tun0; ip link set tun0 mtu 1300 up")

		n.addNetwork(n.Network("apps", `"mtuFrom": "tun0"`))
		n.Write(dropInSettings, `{"mtuFrom": "tun0"}`, 0o644)
		n.config.CNIPath, n.config.Interface = n.installDropIn(), "tun0"
		n.start()
		for i, m := range []mode{apps, bridge} {
			job := renamed(n.job("web", m), fmt.Sprint("pair", i))
			second := *job.TaskGroups[0]
			second.Name = new("second")
			job.TaskGroups = append(job.TaskGroups, &second)
			for _, alloc := range n.run(job) {
				n.serves(alloc)
				equal(n, "NOMAD_IP_http", n.answers(alloc, peer)["NOMAD_IP_http"], hostIP)
				n.Must(sendLarge(n.client.Netns(alloc.ID), peer, peerIP))
			}
		}
		n.clean()
	})
}

// sendLarge sends one datagram that fits Ethernet but not the tunnel. From a
// container with an MTU of 1500, the first such datagram is lost.
func sendLarge(from, to *lab.Netns, address string) error {
	const port, size, patience = 9000, 1400, 20 * time.Second
	var listener net.PacketConn
	if err := to.Do(func() (err error) {
		listener, err = (&net.ListenConfig{}).ListenPacket(context.Background(), "udp4", fmt.Sprint(":", port))
		return err
	}); err != nil {
		return err
	}
	defer listener.Close()
	conn, err := from.Dial(lab.UDP, address, port, patience)
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := conn.Write(make([]byte, size)); err != nil {
		return err
	}
	_ = listener.SetDeadline(time.Now().Add(patience))
	if got, _, err := listener.ReadFrom(make([]byte, 2*size)); got != size {
		return errors.Join(fmt.Errorf("%d of %d bytes from %s crossed the tunnel", got, size, from.Name), err)
	}
	return nil
}

// Nomad offers bridge mode only if it finds the kernel module (nomad#8423).
func TestPlacedWithoutBridgeFingerprint(t *testing.T) {
	onHost(t, func(n *node) {
		n.Sh(`for dir in /sys/module /lib/modules; do [ ! -d $dir ] || mount -t tmpfs tmpfs $dir; done
			[ ! -e /proc/modules ] || mount --bind /dev/null /proc/modules`)
		n.addNetwork(n.Shipped("bridge"))
		n.config.CNIPath = n.installDropIn()
		n.start()
		n.answers(n.run(n.job("web", apps))[0], n.LAN)

		// This shows that the module is hidden, and that drop-in mode cannot help.
		n.server.Submit(renamed(n.job("web", bridge), "refused"))
		var refusal *api.AllocationMetric
		agent.Wait(n.Host, func() error {
			evaluations, _, err := n.server.API.Jobs().Evaluations("refused", nil)
			for _, evaluation := range evaluations {
				if refusal = evaluation.FailedTGAllocs["web"]; refusal != nil {
					return nil
				}
			}
			return errors.Join(errors.New("the scheduler has not refused the bridge job"), err)
		})
		if reasons := fmt.Sprint(refusal.ConstraintFiltered); !strings.Contains(reasons, "missing network") {
			n.T.Errorf("the bridge job was refused for %s, want missing network", reasons)
		}
		n.clean()
	})
}
