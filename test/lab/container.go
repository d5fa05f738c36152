package lab

import (
	current "github.com/containernetworking/cni/pkg/types/100"
)

// Mapping is a port mapping, with the capitalised keys that Nomad sends.
type Mapping struct {
	HostPort, ContainerPort int
	Protocol, HostIP        string
}

// Ports maps host ports to Port as Nomad does: each as both TCP and UDP.
func Ports(hostIP string, hostPorts ...int) []Mapping {
	var mappings []Mapping
	for _, port := range hostPorts {
		mappings = append(mappings, Mapping{port, Port, "tcp", hostIP}, Mapping{port, Port, "udp", hostIP})
	}
	return mappings
}

// Container is a namespace with a server, and what a runtime would send for it.
type Container struct {
	*Netns
	ID, IfName string
	Mappings   []Mapping
	Args       [][2]string
	// Capabilities holds any besides portMappings, as JSON.
	Capabilities map[string]string
	// Result is that of the last successful Add.
	Result *current.Result
}

// Container creates a container that answers with its ID.
func (h *Host) Container(id string, hostPorts ...int) *Container {
	h.T.Helper()
	c := &Container{Netns: h.NewNetns(id), ID: id, IfName: "eth0", Mappings: Ports("", hostPorts...)}
	c.Serve(Port)
	return c
}

// IP returns the first address of the result, which a runtime advertises.
func (c *Container) IP() string { return c.Result.IPs[0].Address.IP.String() }

// IP6 returns the first IPv6 address of the result, or "".
func (c *Container) IP6() string {
	for _, ip := range c.Result.IPs {
		if ip.Address.IP.To4() == nil {
			return ip.Address.IP.String()
		}
	}
	return ""
}

// Die ends the container without a DEL, and waits until the kernel has destroyed
// its namespace, with its links and their peers.
func (c *Container) Die() {
	c.h.T.Helper()
	await := c.WatchTeardown()
	c.StopServing()
	c.Unmount()
	await()
}
