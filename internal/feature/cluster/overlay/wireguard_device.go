package overlay

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"nomad-bridge-cni/internal/feature/cluster/topology"
)

// The device is what WireGuard itself knows of a link: its key, its port and its peers.

// configureDevice reports whether the device is now fit to carry packets.
func configureDevice(r *run, name string, m topology.Mesh, keys Keys) (ready bool) {
	device, err := readDevice(name)
	if err != nil {
		r.fail("read "+name, err)
		return false
	}
	if device.PublicKey.String() != m.Self.PublicKey {
		hasKey := r.change(name+" lacks this node's key", func() error { return setKey(name, m.Membership, keys) })
		if !hasKey {
			return false
		}
	}
	// The peers come before the port, since a port that is wrong tells that their endpoints are too.
	syncPeers(r, device, m)
	if device.ListenPort != int(m.Port) {
		return r.change(fmt.Sprintf("%s does not listen on port %d", name, m.Port), func() error { return setPort(name, m.Port) })
	}
	return true
}

func setKey(name string, m topology.Membership, keys Keys) error {
	private, err := keys.privateFor(m.Network, m.Self.PublicKey)
	if err != nil {
		return err
	}
	return writeDevice(name, wgtypes.Config{PrivateKey: &private})
}

func setPort(name string, port uint16) error {
	err := writeDevice(name, wgtypes.Config{ListenPort: new(int(port))})
	if err == nil {
		return nil
	}
	// The library passes wireguard-go's error number on as text.
	taken := errors.Is(err, unix.EADDRINUSE) || strings.HasSuffix(err.Error(), "errno=-"+strconv.Itoa(int(unix.EADDRINUSE)))
	if taken {
		return errPortTaken
	}
	return err
}

func isBlank(device *wgtypes.Device) bool {
	return device.PrivateKey == wgtypes.Key{} && len(device.Peers) == 0
}

// blankDevice takes a device's key, port and peers away.
func blankDevice(name string) error {
	return writeDevice(name, wgtypes.Config{PrivateKey: new(wgtypes.Key), ListenPort: new(0), ReplacePeers: true})
}

func readDevice(name string) (*wgtypes.Device, error) {
	return askWireGuard(name, func(c *wgctrl.Client) (*wgtypes.Device, error) { return c.Device(name) })
}

func writeDevice(name string, change wgtypes.Config) error {
	_, err := askWireGuard(name, func(c *wgctrl.Client) (*wgtypes.Device, error) { return nil, c.ConfigureDevice(name, change) })
	return err
}

// askWireGuard makes one request. The library would wait for ever for a wireguard-go that hangs, and the
// caller may hold the host lock.
func askWireGuard(name string, request func(*wgctrl.Client) (*wgtypes.Device, error)) (*wgtypes.Device, error) {
	const patience = 3 * time.Second
	type reply struct {
		device *wgtypes.Device
		err    error
	}
	replies := make(chan reply, 1)
	client, err := wgctrl.New()
	if err != nil {
		return nil, err
	}
	go func() {
		defer client.Close()
		device, err := request(client)
		replies <- reply{device, err}
	}()

	select {
	case got := <-replies:
		if errors.Is(got.err, os.ErrNotExist) || errors.Is(got.err, unix.ECONNREFUSED) {
			return nil, fmt.Errorf("no WireGuard serves the link; delete it, or run `wireguard-go %s`", name)
		}
		return got.device, got.err
	case <-time.After(patience):
		return nil, fmt.Errorf("the link's program does not answer; restart `wireguard-go %s`", name)
	}
}

// LastHandshakes returns when each of a network's peers has last had a handshake with this node, by its
// public key. The time is zero for one that has had none. The map is nil if the network does not use WireGuard.
func LastHandshakes(m topology.Membership) (map[string]time.Time, error) {
	w, isWireGuard := TransportOf(m.Tunnel).(wireguard)
	if !isWireGuard {
		return nil, nil
	}
	device, err := readDevice(linkName(w, m.Network))
	if err != nil {
		return nil, err
	}
	handshakes := make(map[string]time.Time, len(device.Peers))
	for _, peer := range device.Peers {
		handshakes[peer.PublicKey.String()] = peer.LastHandshakeTime
	}
	return handshakes, nil
}
