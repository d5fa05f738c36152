package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"nomad-bridge-cni/test/lab"
)

// A workload holds connections open on two ports. echoPort is mapped to the host
// port that is echoOffset above the workload's own, and unmappedPort is not mapped.
const (
	echoPort     = 7
	echoOffset   = 1000
	unmappedPort = 9
)

// workload is a container with mapped ports, on one of an upgradedHost's networks.
type workload struct {
	*lab.Container
	network *lab.Network
	port    int
}

// upgradedHost runs containers of the release, and then this checkout's binary.
type upgradedHost struct {
	*lab.Host
	dual, published, nomad, macvlan *lab.Network
	nextPort                        int
}

func newUpgradedHost(h *lab.Host, release lab.Release) *upgradedHost {
	h.Install(release)
	h.Connect()
	// With these routes, only our rules keep the LAN from a container's own address.
	h.LAN.Sh("ip route add 172.26.0.0/16 via " + lab.HostV4 + "; ip route add fd00::/16 via " + lab.HostV6)
	return &upgradedHost{
		Host: h,
		dual: h.Network("dual", dualStack, `"ingress": "open"`),
		published: h.Network("published", `"bridge": "nomad-cni1", "subnets": ["172.26.96.0/20"]`,
			`"ingress": "published", "allowFrom": ["192.0.2.0/24"]`),
		nomad:    builtInNomad(h, "nomad", "172.26.64.0/20", "/var/run/cni"),
		macvlan:  h.Network("macvlan", `"hostAccess": {}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap)),
		nextPort: 8000,
	}
}

func (u *upgradedHost) add(n *lab.Network, id string) workload {
	u.T.Helper()
	u.nextPort++
	w := workload{allocation(u.Host, id, u.nextPort), n, u.nextPort}
	w.Mappings = append(w.Mappings, lab.Mapping{HostPort: w.port + echoOffset, ContainerPort: echoPort, Protocol: "tcp"})
	n.Add(w.Container)
	return w
}

func (u *upgradedHost) addToEach(role string) (added []workload) {
	u.T.Helper()
	for _, n := range []*lab.Network{u.dual, u.published, u.nomad, u.macvlan} {
		added = append(added, u.add(n, role+"-"+n.List.Name))
	}
	return added
}

func (u *upgradedHost) check(workloads []workload) {
	together(u.Host, len(workloads), func(i int) error { return workloads[i].network.TryCheck(workloads[i].Container) })
}

// remove sends DEL, and looks for what is left of the workloads.
func (u *upgradedHost) remove(workloads []workload) {
	u.T.Helper()
	for _, w := range workloads {
		w.network.Del(w.Container)
		bare(u.Host, w.Container)
	}
	state := strings.Join(u.Snapshot(), "\n")
	for _, w := range workloads {
		traces := []string{w.ID, fmt.Sprint(w.port), fmt.Sprint(w.port + echoOffset)}
		for _, ip := range w.Result.IPs {
			traces = append(traces, regexp.QuoteMeta(ip.Address.IP.String()))
		}
		if left := regexp.MustCompile(`.*\b(`+strings.Join(traces, "|")+`)\b.*`).FindAllString(state, -1); left != nil {
			u.T.Errorf("left after the DEL of %s:\n%s", w.ID, strings.Join(left, "\n"))
		}
	}
	together(u.Host, len(workloads), func(i int) error { return u.LAN.Miss(lab.HostV4, workloads[i].port) })
}

// open returns an error unless every path to and from w that should work does.
func (u *upgradedHost) open(w workload) error {
	err := errors.Join(u.LAN.Reach(lab.HostV4, w.port, w.Name), u.Reach(localhost, w.port, w.Name),
		u.Reach(w.IP(), lab.Port, w.Name), w.Reach(lab.FarV4, lab.Port, "far"))
	if w.network != u.published {
		err = errors.Join(err, u.Far.Reach(lab.HostV4, w.port, w.Name))
	}
	// The drop-in is left out, since its default of ingress depends on the release.
	if w.network == u.dual || w.network == u.macvlan {
		err = errors.Join(err, u.LAN.Reach(w.IP(), lab.Port, w.Name))
	}
	if w.network == u.dual {
		err = errors.Join(err, u.LAN.Reach(lab.HostV6, w.port, w.Name), w.Reach(lab.FarV6, lab.Port, "far"))
	}
	return err
}

// closed returns an error if a client gets past ingress or allowFrom.
func (u *upgradedHost) closed(w workload) error {
	if w.network != u.published {
		return nil
	}
	return errors.Join(u.LAN.Miss(w.IP(), lab.Port), u.Far.Miss(lab.HostV4, w.port))
}

func (u *upgradedHost) probe(workloads []workload) {
	together(u.Host, len(workloads), func(i int) error { return errors.Join(u.open(workloads[i]), u.closed(workloads[i])) })
}

// keepBusy holds a connection to each workload, and probes its open and closed paths.
func (u *upgradedHost) keepBusy(workloads []workload) (stop func()) {
	u.T.Helper()
	probes := map[string]func() error{}
	for _, w := range workloads {
		probes["the connection to "+w.ID] = u.establish(u.LAN, lab.HostV4, w.port+echoOffset, w, echoPort)
		probes["new connections of "+w.ID] = func() error { return u.open(w) }
		probes["the closed paths to "+w.ID] = func() error { return u.closed(w) }
	}
	return u.repeat(probes)
}

// keepBusyFromHost holds a connection from the host to each workload's own address.
// It makes no new ones: without NAT, the kernel drops a flow whose source port
// happens to be that of an earlier, translated flow to the same place.
func (u *upgradedHost) keepBusyFromHost(workloads []workload) (stop func()) {
	u.T.Helper()
	probes := map[string]func() error{}
	for _, w := range workloads {
		probes["the host's connection to "+w.ID] = u.establish(u.Netns, w.IP(), unmappedPort, w, unmappedPort)
	}
	return u.repeat(probes)
}

// repeat runs each named probe until stop, and once more after that. Any error
// fails the test.
func (u *upgradedHost) repeat(probes map[string]func() error) (stop func()) {
	var stopping atomic.Bool
	var clients sync.WaitGroup
	stop = func() { stopping.Store(true); clients.Wait() }
	u.T.Cleanup(stop)
	for name, probe := range probes {
		clients.Go(func() {
			for range 20000 {
				last := stopping.Load()
				err := probe()
				// Without tcx, a link drops packets for a moment as it gets its guard.
				if errors.Is(err, os.ErrDeadlineExceeded) && !lab.HasTCX() {
					err = probe()
				}
				if u.T.Context().Err() != nil { // the test has ended early, which cancels every dial
					return
				}
				if err != nil {
					u.T.Errorf("%s: %v", name, err)
					return
				}
				if last {
					return
				}
				time.Sleep(50 * time.Millisecond)
			}
			u.T.Errorf("%s: never told to stop", name)
		})
	}
	return stop
}

// establish connects from a namespace to host:port, which must lead to w's
// containerPort. Each call of exchange sends a byte there and back on that connection.
func (u *upgradedHost) establish(from *lab.Netns, host string, port int, w workload, containerPort int) (exchange func() error) {
	u.T.Helper()
	const timeout = 10 * time.Second
	var listener net.Listener
	u.Must(w.Do(func() (err error) {
		listener, err = (&net.ListenConfig{}).Listen(u.T.Context(), "tcp4", fmt.Sprint(":", containerPort))
		return err
	}))
	defer listener.Close()
	client, err := from.Dial(lab.TCP, host, port, timeout)
	u.Must(err)
	u.Must(listener.(*net.TCPListener).SetDeadline(time.Now().Add(timeout)))
	server, err := listener.Accept()
	u.Must(err)
	go func() { _, _ = io.Copy(server, server) }()
	return func() error {
		_ = client.SetDeadline(time.Now().Add(timeout))
		if _, err := client.Write([]byte("?")); err != nil {
			return err
		}
		_, err := client.Read(make([]byte, 1))
		return err
	}
}

// listedAttachment has the keys of `list --json` that the release prints.
type listedAttachment struct {
	Network, ContainerID, IfName, Netns, Namespace, Job, Group, Alloc, Address, Owner string
	Addresses, Warnings                                                               []string
	Ports                                                                             []lab.Mapping
}

func (u *upgradedHost) list() []listedAttachment {
	u.T.Helper()
	var out struct{ Attachments []listedAttachment }
	u.Must(json.Unmarshal(u.RunInstalled("list", "--json"), &out))
	slices.SortFunc(out.Attachments, func(a, b listedAttachment) int { return strings.Compare(a.ContainerID, b.ContainerID) })
	return out.Attachments
}

// lists fails the test unless `list` shows just these workloads, all alive.
func (u *upgradedHost) lists(workloads []workload) {
	u.T.Helper()
	var got, want []string
	for _, a := range u.list() {
		got = append(got, fmt.Sprintln(a.ContainerID, a.Network, a.Job, a.Address, len(a.Ports), a.Owner))
	}
	for _, w := range workloads {
		want = append(want, fmt.Sprintln(w.ID, w.network.List.Name, "shop", w.IP(), len(w.Mappings), "alive"))
	}
	slices.Sort(want)
	equal(u.Host, "list", strings.Join(got, ""), strings.Join(want, ""))
}

// repair returns the changes that the command reports.
func (u *upgradedHost) repair(flags ...string) []struct{ Kind, What string } {
	u.T.Helper()
	var out struct {
		Changes []struct{ Kind, What string }
		Errors  []string
	}
	u.Must(json.Unmarshal(u.RunInstalled(append([]string{"repair", "--json"}, flags...)...), &out))
	equal(u.Host, "repair's errors", strings.Join(out.Errors, "\n"), "")
	return out.Changes
}

// repairSpares fails the test if repair finds fault with what the release has made for one
// of the containers. It may want to change the rules that all containers share.
func (u *upgradedHost) repairSpares(containers ...*lab.Container) {
	u.T.Helper()
	var names []string
	for _, c := range containers {
		names = append(names, c.ID)
		for _, ip := range c.Result.IPs {
			names = append(names, regexp.QuoteMeta(ip.Address.IP.String()))
		}
	}
	namesOne := regexp.MustCompile(`\b(` + strings.Join(names, "|") + `)\b`)
	for _, change := range u.repair("--dry-run") {
		ofRules := slices.Contains([]string{"missing", "stale", "order"}, change.Kind)
		if !ofRules || namesOne.MatchString(change.What) {
			u.T.Errorf("after the upgrade, repair would change: %v", change)
		}
	}
}

func containersOf(workloads []workload) (containers []*lab.Container) {
	for _, w := range workloads {
		containers = append(containers, w.Container)
	}
	return containers
}

func (u *upgradedHost) nothingToRepair(when string) {
	u.T.Helper()
	if changes := u.repair("--dry-run"); len(changes) > 0 {
		u.T.Errorf("%s, repair would change: %v", when, changes)
	}
}
