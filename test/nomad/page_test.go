package nomad

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// taskPort is where the tasks of the job files listen.
const taskPort = "8080"

// page is what those tasks serve: their NOMAD_ variables.
type page map[string]string

// fetch gets the page at an address, and fails unless it is the allocation's.
func fetch(from *lab.Netns, address string, alloc *api.Allocation) (page, error) {
	const patience = 20 * time.Second
	target, err := netip.ParseAddrPort(address)
	if err != nil {
		return nil, fmt.Errorf("address %q: %w", address, err)
	}
	conn, err := from.Dial(lab.TCP, target.Addr().String(), int(target.Port()), patience)
	if err != nil {
		return nil, fmt.Errorf("from %s: %w", from.Name, err)
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(patience))
	if _, err := io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n"); err != nil {
		return nil, err
	}
	reply, err := io.ReadAll(conn)
	variables := page{}
	for line := range strings.Lines(string(reply)) {
		if name, value, ok := strings.Cut(strings.TrimSpace(line), "="); ok {
			variables[name] = value
		}
	}
	if got := variables["NOMAD_ALLOC_ID"]; err == nil && got != alloc.ID {
		err = fmt.Errorf("from %s, %s is answered by %q, want %s", from.Name, address, got, alloc.ID)
	}
	return variables, err
}

// ownPage waits for the task to listen. It asks from inside the allocation, so
// that no path under test gets a second try.
func (n *node) ownPage(alloc *api.Allocation) (variables page) {
	n.T.Helper()
	inside := n.client.Netns(alloc.ID)
	agent.Wait(n.Host, func() (err error) {
		variables, err = fetch(inside, "127.0.0.1:"+taskPort, alloc)
		return err
	})
	return variables
}

// answers fails the test unless the allocation's own address answers the host,
// and each of its NOMAD_ADDR_ values answers the host and the other machines.
func (n *node) answers(alloc *api.Allocation, others ...*lab.Netns) page {
	n.T.Helper()
	variables := n.ownPage(alloc)
	reach := func(from *lab.Netns, address string) {
		n.T.Helper()
		if _, err := fetch(from, address, alloc); err != nil {
			n.T.Error(err)
		}
	}
	reach(n.Netns, net.JoinHostPort(alloc.NetworkStatus.Address, taskPort))
	for _, port := range alloc.AllocatedResources.Shared.Ports {
		address := variables["NOMAD_ADDR_"+port.Label]
		equal(n, "NOMAD_ADDR_"+port.Label, address, hostAddress(alloc, port.Label))
		for _, from := range append(others, n.Netns) {
			reach(from, address)
		}
	}
	return variables
}

// hostPort returns what the scheduler gave to a port's label.
func hostPort(alloc *api.Allocation, label string) api.PortMapping {
	for _, port := range alloc.AllocatedResources.Shared.Ports {
		if port.Label == label {
			return port
		}
	}
	return api.PortMapping{}
}

func hostAddress(alloc *api.Allocation, label string) string {
	port := hostPort(alloc, label)
	return net.JoinHostPort(port.HostIP, strconv.Itoa(port.Value))
}

// addressOn returns the IPv4 address that the kernel has on an allocation's interface.
func (n *node) addressOn(alloc *api.Allocation, ifName string) string {
	n.T.Helper()
	return strings.TrimSpace(n.Sh("ip -n " + alloc.ID + " -o -4 addr show dev " + ifName + ` | awk -F '[ /]+' '{print $4}'`))
}
