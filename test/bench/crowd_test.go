package bench

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"nomad-bridge-cni/test/lab"
)

// crowd is something that a host can have a lot of, and that a call should not pay for.
type crowd struct {
	// name selects it in -run, and noun describes it in the table.
	name, noun string
	// usual is its size on a well-used host.
	usual int
	add   func(h *host, n int)
}

var crowds = []crowd{
	{"none", "nothing", 0, func(*host, int) {}},
	{"quiet-rules", "foreign rules", 2000, func(h *host, n int) { h.ForeignRules(n) }},
	{"busy-rules", "foreign rules, a commit every 20 ms", 2000, (*host).addBusyRules},
	{"processes", "processes", 300, (*host).startProcesses},
	{"files", "open files", 10000, (*host).openFiles},
	{"sockets", "listening sockets", 2000, (*host).openSockets},
	{"host-routes", "routes on the host", 600, (*host).addHostRoutes},
	{"ipam-routes", "routes in the IPAM result", 600, (*host).configureRoutes},
}

// mixedCrowd is a little of everything, for the test of the harness.
var mixedCrowd = crowd{"mixed", "of each", 3, func(h *host, n int) {
	h.addBusyRules(n)
	h.startProcesses(n)
	h.openFiles(n)
	h.openSockets(n)
	h.addHostRoutes(n)
	h.configureRoutes(n)
}}

func (h *host) addBusyRules(n int) {
	h.ForeignRules(n)
	h.KeepCommitting(20 * time.Millisecond)
}

// startProcesses starts idle processes, which end with the sandbox.
func (h *host) startProcesses(n int) {
	h.Sh(fmt.Sprintf("for _ in $(seq %d); do sleep 3600 >/dev/null 2>&1 & done", n))
}

// openFiles has other processes hold n descriptors, each within the usual limit of 1,024.
func (h *host) openFiles(n int) {
	const perProcess = 1000
	file, err := os.Open(os.DevNull)
	h.Must(err)
	defer file.Close()
	for ; n > 0; n -= perProcess {
		cmd := h.Command("sleep", "3600")
		cmd.Stdout, cmd.ExtraFiles = file, slices.Repeat([]*os.File{file}, min(n, perProcess))
		h.Start(cmd)
	}
}

// openSockets has other processes hold n sockets, TCP and UDP in turn, on ports above
// those that containers get.
func (h *host) openSockets(n int) {
	const perProcess, first = 1000, 40000
	for done := 0; done < n; done += perProcess {
		cmd := h.Command("sleep", "3600")
		for i := done; i < min(n, done+perProcess); i++ {
			kind := []int{syscall.SOCK_STREAM, syscall.SOCK_DGRAM}[i%2]
			fd, err := syscall.Socket(syscall.AF_INET, kind|syscall.SOCK_CLOEXEC, 0)
			h.Must(err)
			if h.Must(syscall.Bind(fd, &syscall.SockaddrInet4{Port: first + i/2})); kind == syscall.SOCK_STREAM {
				h.Must(syscall.Listen(fd, 1))
			}
			cmd.ExtraFiles = append(cmd.ExtraFiles, os.NewFile(uintptr(fd), "socket"))
		}
		h.Start(cmd)
		for _, socket := range cmd.ExtraFiles {
			h.Must(socket.Close())
		}
	}
}

// destination returns the i-th of many distinct subnets.
func destination(i int) string { return fmt.Sprintf("10.%d.%d.0/24", i/256, i%256) }

func (h *host) addHostRoutes(n int) {
	var script strings.Builder
	for i := range n {
		fmt.Fprintf(&script, "route add %s via %s\n", destination(i), lab.LANV4)
	}
	cmd := h.Command("ip", "-batch", "-")
	cmd.Stdin = strings.NewReader(script.String())
	if out, err := cmd.CombinedOutput(); err != nil {
		h.T.Fatalf("ip route add: %v: %s", err, out)
	}
}

// configureRoutes gives every container n routes besides its default route. Our
// plugin gets the stock list as its delegates, since the shorthand has no routes.
func (h *host) configureRoutes(n int) {
	const defaultRoute = `{"dst": "0.0.0.0/0"}`
	routes := []string{defaultRoute}
	for i := range n {
		routes = append(routes, fmt.Sprintf(`{"dst": %q}`, destination(i)))
	}
	list := strings.Replace(stockPlugins, defaultRoute, strings.Join(routes, ", "), 1)
	d := cniDriver{h: h.Host, dir: lab.StockDir()}
	if h.contender.ours() {
		d.dir = lab.BinDir()
		list = fmt.Sprintf(`[{"type": "nomad-bridge-cni", "capabilities": {"portMappings": true}, %s, "delegates": %s}]`, h.contender.keys(), list)
	}
	h.Must(json.Unmarshal([]byte(list), &d.plugins))
	h.driver = d
}
