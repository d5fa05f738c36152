package integration

import (
	"io"
	"net"
	"os"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

func TestSubnetMustNotCutTheHostOff(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		h.Serve(lab.Port)
		h.Sh(`ip link add office0 up type bridge; ip addr add 10.20.0.9/16 dev office0
			ip link add cloud0 up type veth peer name cloud1; ip link set cloud1 up; ip addr add 10.30.0.5/32 dev cloud0
			ip route add 10.99.0.0/16 nexthop via 10.31.0.1 dev cloud0 onlink nexthop via ` + lab.RouterV4)
		c, clean := h.Container("web", 8080), h.Snapshot()
		subnets := func(list string) string { return `"subnets": ["` + list + `"]` }
		for keys, occupant := range map[string]string{
			subnets("192.0.2.0/25"):                   "own address 192.0.2.10 on uplink0",
			subnets("192.0.0.0/16"):                   "own address 192.0.2.10 on uplink0",
			subnets("192.0.2.128/25"):                 "router 192.0.2.254 on uplink0",
			subnets(`10.1.0.0/24", "2001:db8:1::/80`): "own address 2001:db8:1::10 on uplink0",
			subnets("2001:db8:1::80/121"):             "router 2001:db8:1::fe on uplink0",
			subnets("10.20.0.0/24"):                   "own address 10.20.0.9 on office0",
			subnets("10.30.0.0/24"):                   "own address 10.30.0.5 on cloud0",
			subnets("10.31.0.0/24"):                   "router 10.31.0.1 on cloud0",
			delegates(`{"type": "ptp", "ipam": {"type": "host-local", "subnet": "192.0.2.0/25"}}`, portmap): "own address 192.0.2.10",
		} {
			h.Refused(h.Network("apps", keys).TryAdd(c), codeConfig, "would cut the host off", occupant, "choose a subnet")
		}
		n := h.Network("apps", subnets("192.0.2.0/25"))
		examine(h).only("error", "subnet-overlap", "192.0.2.0/25 contains the host's own address 192.0.2.10 on uplink0")
		tryOperate(h, "init").exits(1, "would cut the host off")
		n.Del(c)
		h.Unchanged(clean)
		h.LAN.Reaches(lab.HostV4, lab.Port, "host")

		// An overlay's device has the first address of the node's subnet.
		h.Sh("ip addr add 10.40.0.0/32 dev cloud0")
		n = h.Network("apps", subnets("10.40.0.0/24"))
		n.Add(c)
		healthy(h)

		// Networks that run go on, ours and one that is migrated from the stock plugins.
		stock := wholeStockChain(h, "stock")
		stock.Add(h.Container("stock"))
		h.Sh("ip addr add 10.40.0.200/32 dev cloud0; ip addr add 10.3.0.200/32 dev cloud0")
		answers(h, 8081, n.Add(h.Container("second", 8081)))
		answers(h, 8082, h.Wrap(string(stock.List.Bytes)).Add(h.Container("migrated", 8082)))
		operate(h, "init")
		examine(h).has("warning", "subnet-overlap", "own address 10.40.0.200 on cloud0")
	})
}

// hostSocket opens a server's socket on the host. A network of "tcp" or "udp" with no
// address takes both families.
func hostSocket(h *lab.Host, network, address string) (socket io.Closer) {
	h.T.Helper()
	var err error
	if config := new(net.ListenConfig); strings.HasPrefix(network, "udp") {
		socket, err = config.ListenPacket(h.T.Context(), network, address)
	} else {
		socket, err = config.Listen(h.T.Context(), network, address)
	}
	h.Must(err)
	return socket
}

// asProgram returns a path that runs the shell under another name.
func asProgram(h *lab.Host, name string) string {
	h.Sh("ln -sf /bin/sh /run/lab/bin/" + name)
	return "/run/lab/bin/" + name
}

func TestHostSocketOwnsItsPort(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		n := h.Network("apps", `"portConflict": "refuse"`)
		clean, c := h.Baseline(n), h.Container("web")
		var many []int
		for port := 2200; port < 2300; port++ {
			many = append(many, port)
		}
		for _, k := range []struct {
			network, address string
			mappings         []lab.Mapping
			taken            string
		}{
			{"tcp4", ":2222", lab.Ports("", 8080, 2222), "2222/tcp is in use by the host's socket 0.0.0.0:2222"},
			{"udp4", ":2222", lab.Ports("", 2222), "2222/udp"},
			{"tcp", ":2222", lab.Ports(lab.HostV4, 2222), "socket [::]:2222"},
			{"tcp4", "127.0.0.1:2222", lab.Ports("", 2222), "socket 127.0.0.1:2222"},
			{"udp4", lab.HostV4 + ":2222", lab.Ports(lab.HostV4, many...), lab.HostV4 + ":2222/udp"},
			{"tcp4", "127.0.0.1:2222", lab.Ports(lab.HostV4, 2222), ""},
			{"tcp6", ":2222", lab.Ports("", 2222), ""},
			{"udp4", ":2222", lab.Ports("", 2222)[:1], ""},
		} {
			socket := hostSocket(h, k.network, k.address)
			if c.Mappings = k.mappings; k.taken == "" {
				n.Add(c)
				healthy(h)
			} else {
				h.Refused(n.TryAdd(c), codePortTaken, k.taken, "sport = :2222")
			}
			n.Del(c)
			h.Must(socket.Close())
		}
		h.Unchanged(clean)

		// A service that starts later fails no repeated ADD, unless the port is new to it.
		c.Mappings = lab.Ports("", 8080)
		n.Add(c)
		late := hostSocket(h, "tcp4", ":8080")
		h.Serve(2222)
		n.Add(c)
		examine(h).only("error", "port-contested", "8080/tcp", "container web", "(process 1)")
		h.Must(late.Close())
		c.Mappings = lab.Ports("", 8080, 2222)
		h.Refused(n.TryAdd(c), codePortTaken, "2222/tcp")
		answers(h, 8080, c)
		h.LAN.Reaches(lab.HostV4, 2222, "host")
		n.Del(c)

		dual := h.Network("dual", `"portConflict": "refuse"`, `"builtin": true`, `"bridge": "dual0"`, `"subnets": ["10.7.0.0/24", "fd00:7::/64"]`)
		only6 := hostSocket(h, "tcp6", ":6666")
		c.Mappings = lab.Ports("", 6666)
		h.Refused(dual.TryAdd(c), codePortTaken, "[::]:6666")
		h.Must(only6.Close())

		n = h.Network("apps", `"portConflict": "newest"`)
		c.Mappings = lab.Ports("", 2222)
		answers(h, 2222, n.Add(c))
		contains(h, recordOf(h, c), "host port 2222/tcp is in use by the host's socket")
		examine(h, "--port", "2222").only("warning", "port-contested", "2222/tcp", "2222/udp")
		h.StopServing()
		healthy(h)
	})
}

func TestReservedPortIsNoRival(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		n := h.Network("apps")
		c := h.Container("web", 8080)
		listener := hostSocket(h, "tcp4", ":8080")
		reservation, err := listener.(*net.TCPListener).File()
		h.Must(err)
		addFrom := func(runtime string) error {
			call := n.Call("ADD", c).Cmd()
			cmd := h.Command(asProgram(h, runtime), "-c", call.Path+"; exit")
			cmd.Env, cmd.Stdin = call.Env, call.Stdin
			_, err := lab.Output(cmd)
			return err
		}
		h.Refused(addFrom("nomad"), codePortTaken, "8080/tcp")
		h.Must(addFrom("crio"))
		lacks(h, recordOf(h, c), "in use")
		answers(h, 8080, c)

		// podman hands the socket to a conmon that has the container's ID among its arguments.
		hold := func(id string) (stop func()) {
			cmd := h.Command(asProgram(h, "conmon"), "-c", "read -r _", id)
			_, err := cmd.StdinPipe()
			h.Must(err)
			cmd.ExtraFiles = []*os.File{reservation}
			return h.Start(cmd)
		}
		h.Must(listener.Close())
		hold(c.ID)
		stop := hold("other")
		h.Must(reservation.Close())
		examine(h).only("warning", "port-contested", "conmon (process")
		stop()
		healthy(h)
	})
}

func TestDropInSparesWhatTheHostUses(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		h.Serve(2222)
		installDropIn(h)
		n, c := h.Conflist(nomadBridge), h.Container("web", 2222)
		h.Sh("ip addr add 172.26.70.9/16 dev uplink0")
		h.Refused(n.TryAdd(c), codeConfig, "own address 172.26.70.9 on uplink0")
		n.Del(c)
		h.Sh("ip addr del 172.26.70.9/16 dev uplink0")

		h.Refused(n.TryAdd(c), codePortTaken, "2222/tcp")
		bare(h, c)
		h.LAN.Reaches(lab.HostV4, 2222, "host")
		h.StopServing()
		answers(h, 2222, n.Add(c))
	})
}
