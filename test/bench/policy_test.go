package bench

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/test/lab"
)

// Under the policy there are this many rules. Each is for one job, which takes port 80 from
// the job before it and from a CIDR, and may connect to the next job, to DNS on the host,
// and to HTTPS outside. Twenty namespaces are isolated.
const policyRules = 200

func benchJob(i int) (namespace, job string) {
	i = (i + policyRules) % policyRules
	return fmt.Sprint("team-", i/10), fmt.Sprint("job-", i)
}

// benchPolicy returns a text in which every rule depends on edition.
func benchPolicy(rules, edition int) string {
	selector := func(i int) string {
		namespace, job := benchJob(i)
		return fmt.Sprintf(`{"namespace": %q, "job": %q}`, namespace, job)
	}
	var list []string
	for i := policyRules - rules; i < policyRules; i++ {
		list = append(list, fmt.Sprintf(`{"name": "rule-%d", "select": %s,
  "ingress": [{"from": [%s, {"cidr": "10.%d.0.0/16"}], "ports": ["80/tcp", "%d/tcp"]}],
  "egress": [{"to": [%s], "ports": ["80/tcp"]}, {"to": [{"host": true}], "ports": ["53"]}, {"to": [{"cidr": "0.0.0.0/0"}], "ports": ["%d/tcp"]}]}`,
			i, selector(i), selector(i-1), i, 9000+edition, selector(i+1), 443+edition))
	}
	return `{"version": 1, "isolateNamespaces": true, "rules": [` + "\n" + strings.Join(list, ",\n") + "]}"
}

// policyBench switches one host's policy on and off in turn, so that a machine whose speed
// drifts treats both alike.
type policyBench struct {
	*host
	// samples holds each figure without and with the policy.
	samples map[string]*[2][]float64
	rows    []string
}

func (b *policyBench) note(row string, on int, value float64) {
	if b.samples[row] == nil {
		b.samples[row], b.rows = &[2][]float64{}, append(b.rows, row)
	}
	b.samples[row][on] = append(b.samples[row][on], value)
}

// use writes the conflist, and makes it the one that calls go by.
func (b *policyBench) use(who contender, on int) {
	keys := who.keys() + [...]string{"", ", " + lab.PolicyKey}[on]
	plugins := fmt.Sprintf(ourPlugins, keys)
	b.Conflist(`{"cniVersion": "1.0.0", "name": "bench", "plugins": ` + plugins + `}`)
	d := cniDriver{h: b.Host, dir: lab.BinDir()}
	b.Must(json.Unmarshal([]byte(plugins), &d.plugins))
	b.driver = d
}

func (b *policyBench) apply() (milliseconds float64) {
	start := time.Now()
	b.Sh(lab.Binary() + " policy apply --config-dir " + lab.ConfDir)
	return time.Since(start).Seconds() * 1000
}

func (b *policyBench) member(job int) *container {
	c := b.container(usualPorts)
	namespace, id := benchJob(job)
	c.args = "IgnoreUnknown=true;NOMAD_NAMESPACE=" + namespace + ";NOMAD_JOB_ID=" + id + ";NOMAD_GROUP_NAME=main"
	return c
}

func TestPolicyCost(t *testing.T) {
	p, err := planFromFlags(flag.CommandLine)
	if err != nil {
		t.Fatal(err)
	}
	backends := [][2]contender{{builtinNFTables, nftables}, {builtinIPTables, iptables}}
	if !p.timed {
		backends = backends[:1]
	}
	for _, drivers := range backends {
		// The outer subtest waits for the parallel one inside it.
		t.Run(string(drivers[1]), func(t *testing.T) {
			t.Run("host", func(t *testing.T) {
				if lab.Isolate(t) {
					measurePolicy(&policyBench{host: newHost(t, p, drivers[0]), samples: map[string]*[2][]float64{}}, drivers)
				}
			})
		})
	}
}

func measurePolicy(b *policyBench, drivers [2]contender) {
	running, rules, rounds, calls, pairs := fullHost, policyRules, 3, 10, 60
	if !b.plan.timed {
		running, rules, rounds, calls, pairs = 2, 3, 1, 1, 1
	}
	b.Must(os.Setenv("NETCONFPATH", lab.ConfDir)) // An ADD finds its conflist, as it does under Nomad.
	// The last rules are the furthest from the start of every chain.
	client, server := b.member(policyRules-2), b.member(policyRules-1)
	b.call(add, client)
	b.call(add, server)
	for i := range running - 2 {
		b.call(add, b.member(i))
	}
	listener, to := b.listenIn(server)
	b.progress(fmt.Sprint(running, " containers run"))

	for round := range rounds {
		for on := range 2 {
			b.WritePolicy(benchPolicy(rules, 2*round))
			b.use(drivers[0], on)
			if took := b.apply(); on == 1 {
				b.note("`policy apply`, from no policy (ms)", on, took)
				b.WritePolicy(benchPolicy(rules, 2*round+1))
				b.note("`policy apply`, every rule changed (ms)", on, b.apply())
			}
			for _, who := range drivers {
				b.use(who, on)
				for i := range calls + 1 {
					c := b.member(i * 13)
					time.Sleep(b.plan.window / 2) // for the kernel to finish with the last link
					// The first call with another conflist compares everything.
					if added, deleted := b.call(add, c), b.call(del, c); i > 0 {
						b.note("ADD, "+who.title()+" (ms)", on, added)
						b.note("DEL, "+who.title()+" (ms)", on, deleted)
					}
				}
			}
		}
	}
	// A switch takes a second, so each is followed by several samples.
	const samples = 5
	for pair := 0; pair < pairs; pair += samples {
		for on := range 2 {
			b.use(drivers[0], on)
			b.apply()
			if pair == 0 {
				b.expectPolicy(on == 1, server, listener)
			}
			for range min(samples, pairs) {
				b.Must(client.Do(func() error { return b.measureTraffic(on, listener, to) }))
			}
		}
	}
	lines := [][]string{{"", "Without", "With", "Ratio"}}
	for _, row := range b.rows {
		line := []string{row, "", rounded(median(b.samples[row][1])), ""}
		if without := b.samples[row][0]; without != nil {
			line[1], line[3] = rounded(median(without)), fmt.Sprintf("%.2f", median(b.samples[row][1])/median(without))
		}
		lines = append(lines, line)
	}
	if b.plan.timed {
		fmt.Printf("\n%s\n", table(lines))
	}
}

// expectPolicy goes by a client on the LAN, which the policy does not admit.
func (b *policyBench) expectPolicy(on bool, server *container, listener int) {
	patience := map[bool]time.Duration{true: 300 * time.Millisecond, false: 10 * time.Second}[on]
	conn, err := b.LAN.Dial(lab.TCP, lab.HostV4, server.lastPort(), patience)
	if (err != nil) != on {
		b.T.Fatalf("the policy being on is %t, and a client on the LAN got %v", on, err)
	} else if !on {
		accepted, _, err := unix.Accept(listener)
		b.Must(err)
		b.Must(errors.Join(unix.Close(accepted), conn.Close()))
	}
}

// measureTraffic has one thread play both ends, as measureConnections does.
func (b *policyBench) measureTraffic(on, listener int, to unix.Sockaddr) error {
	start, count := time.Now(), 0.0
	for ; count == 0 || time.Since(start) < b.plan.window; count++ {
		if err := handshake(listener, to); err != nil {
			return err
		}
	}
	b.note("New connections (per second)", on, count/time.Since(start).Seconds())

	sender, err := streamSocket()
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(sender) }()
	if err := unix.Connect(sender, to); err != nil && !errors.Is(err, unix.EINPROGRESS) {
		return err
	}
	const patience = 10_000
	_, _ = unix.Poll([]unix.PollFd{{Fd: int32(listener), Events: unix.POLLIN}}, patience) // Accept4 reports a timeout
	receiver, _, err := unix.Accept4(listener, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(receiver) }()
	buffer, received := make([]byte, 256<<10), 0
	for start = time.Now(); received == 0 || time.Since(start) < b.plan.window; {
		_, writeErr := unix.Write(sender, buffer)
		size, readErr := unix.Read(receiver, buffer)
		if err := errors.Join(writeErr, readErr); err != nil && (!errors.Is(err, unix.EAGAIN) || time.Since(start) > patience*time.Millisecond) {
			return err
		}
		received += max(size, 0)
	}
	b.note("Throughput of one connection (Gbit/s)", on, float64(received)*8/1e9/time.Since(start).Seconds())
	return nil
}
