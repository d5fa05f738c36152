package nomad

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"testing"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// Stock macvlan leaves the host, and so Nomad's checks and NOMAD_ADDR_*, without a
// path to the container (nomad#12256).
func TestAdvertisedAddressOnMacvlan(t *testing.T) {
	onHost(t, func(n *node) {
		n.addNetwork(n.Shipped("macvlan"))
		n.addNetwork(n.Shipped("two-interfaces"))
		n.start()
		lan := netip.MustParsePrefix(lab.HostV4 + "/24")
		// Left to itself, Nomad would pick eth0 of the two.
		for _, c := range []struct{ network, ifName string }{{"macvlan", "eth0"}, {"two-interfaces", "lan0"}} {
			alloc := n.run(renamed(n.job("web", mode("cni/"+c.network)), c.network))[0]
			address := n.addressOn(alloc, c.ifName)
			equal(n, address+" is on the LAN", lan.Contains(netip.MustParseAddr(address)), true)
			n.advertises(alloc, c.ifName, n.answers(alloc, n.LAN, n.Far))
			_, err := fetch(n.LAN, net.JoinHostPort(address, taskPort), alloc)
			n.Must(err)
		}
		n.clean()
	})
}

// advertises checks the address table of docs/nomad.md for an allocation of the
// web job, and waits for Nomad's own health check to pass.
func (n *node) advertises(alloc *api.Allocation, ifName string, variables page) {
	n.T.Helper()
	address, port := n.addressOn(alloc, ifName), strconv.Itoa(hostPort(alloc, "http").Value)
	equal(n, "the API's address", alloc.NetworkStatus.Address, address)
	equal(n, "the API's interface", alloc.NetworkStatus.InterfaceName, ifName)
	want := page{
		"NOMAD_IP_http": lab.HostV4, "NOMAD_HOST_IP_http": lab.HostV4, "NOMAD_HOST_PORT_http": port, "NOMAD_PORT_http": taskPort,
		"NOMAD_ADDR_http": lab.HostV4 + ":" + port, "NOMAD_HOST_ADDR_http": lab.HostV4 + ":" + port,
	}
	if n.sendsCheck() {
		want["NOMAD_ALLOC_IP_http"], want["NOMAD_ALLOC_ADDR_http"] = address, address+":"+taskPort
		equal(n, "the job on record", n.attachments()[alloc.ID].Job, alloc.JobID)
	}
	for name, value := range want {
		equal(n, name, variables[name], value)
	}
	equal(n, "the service", n.service("web", alloc), address+":"+taskPort)
	agent.Wait(n.Host, func() error {
		checks, err := n.client.API.Allocations().Checks(alloc.ID, nil)
		for _, check := range checks {
			if check.Status == "success" {
				return nil
			}
		}
		return errors.Join(fmt.Errorf("the health check has not passed: %+v", checks), err)
	})
}

// service returns the address at which an allocation has registered a service.
func (n *node) service(name string, alloc *api.Allocation) (address string) {
	n.T.Helper()
	agent.Wait(n.Host, func() error {
		services, _, err := n.server.API.Services().Get(name, nil)
		for _, service := range services {
			if service.AllocID == alloc.ID {
				address = net.JoinHostPort(service.Address, strconv.Itoa(service.Port))
				return nil
			}
		}
		return errors.Join(fmt.Errorf("%s has not registered %s", alloc.ID, name), err)
	})
	return address
}
