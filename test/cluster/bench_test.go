package cluster

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"nomad-bridge-cni/test/agent"
)

var benchRun = flag.Bool("bench-run", false, "run TestBench")

// TestBench measures whole runs of the plugin against one server, through a relay
// that counts. Container IDs look like allocations', so each ADD looks one up.
// Without -bench-run it only proves, at a tiny scale, that the harness works.
func TestBench(t *testing.T) {
	if !agent.Isolate(t) {
		return
	}
	s := newSite(t)
	r := s.relay(s.server(agent.Config{}))
	b := &bench{site: s, relay: r, rand: rand.New(rand.NewPCG(1, 2)), rounds: 200}
	if !*benchRun {
		b.rounds = 2
		b.fill(`{"subnet": "10.0.0.0/27"}`, 4)
		b.churn(`{"subnet": "10.0.0.0/27"}`, 2)
		b.measure("/27", `{"subnet": "10.0.0.0/27"}`, 4)
		return
	}
	fmt.Println("| Pool | Leases | Requests per ADD: mean, most | KiB per ADD | ADD: median, 95th percentile | Requests per DEL |")
	fmt.Println("|---|---|---|---|---|---|")
	b.measure("/19, 8,189 addresses", `{"subnet": "10.0.0.0/19"}`, 100)
	b.measure("/19", `{"subnet": "10.0.0.0/19"}`, 5000)
	// The hardest pool to search: a full range, extended until it is 95% full.
	b.network, b.held = "packed", nil
	b.fill(`{"subnet": "10.0.0.0/19", "rangeEnd": "10.0.19.137"}`, 5000)
	b.measure("5,263 addresses, 95% full, the free ones together", `{"subnet": "10.0.0.0/19", "rangeEnd": "10.0.20.144"}`, 5000)
	b.churn(`{"subnet": "10.0.0.0/19", "rangeEnd": "10.0.20.144"}`, 600)
	b.measure("the same, the free ones scattered", `{"subnet": "10.0.0.0/19", "rangeEnd": "10.0.20.144"}`, 5000)
	b.outage()
}

type bench struct {
	*site
	relay   *relay
	rand    *rand.Rand
	network string
	held    []int
	next    int
	rounds  int
}

// calls returns the call for each container. They are spread over 100 journals, as
// over 100 nodes.
func (b *bench) calls(span string) func(container int) call {
	n := b.stock("bench" + b.network)
	return func(container int) call {
		return call{network: n, id: fmt.Sprintf("00000000-0000-0000-0000-%012d", container), keys: map[string]string{
			"master": `"lan"`,
			"ipam":   fmt.Sprintf(`{%s, "tokenFile": %q, "ranges": [[%s]], "dataDir": "/run/node%d", "timeout": "60s"}`, b.relay.key, tokenFile, span, container%100),
		}}
	}
}

func (b *bench) fill(span string, leases int) {
	callOf, work := b.calls(span), make(chan int)
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() {
			for container := range work {
				if _, err := b.try("ADD", callOf(container)); err != nil {
					b.T.Error(err)
				}
			}
		})
	}
	for ; len(b.held) < leases; b.next++ {
		b.held = append(b.held, b.next)
		work <- b.next
	}
	close(work)
	wg.Wait()
}

// churn replaces containers at random.
func (b *bench) churn(span string, count int) {
	callOf, leases := b.calls(span), len(b.held)
	b.rand.Shuffle(leases, func(i, j int) { b.held[i], b.held[j] = b.held[j], b.held[i] })
	for _, container := range b.held[:count] {
		b.must("DEL", callOf(container))
	}
	b.held = b.held[count:]
	b.fill(span, leases)
}

// measure adds and deletes one container at a time, so the pool stays as it is.
func (b *bench) measure(pool, span string, leases int) {
	rounds := b.rounds
	b.fill(span, leases)
	callOf := b.calls(span)
	var times []time.Duration
	var adds, most, bytes, dels int64
	for range rounds {
		c := callOf(b.next)
		b.next++
		b.relay.requests.Store(0)
		b.relay.bytes.Store(0)
		start := time.Now()
		b.must("ADD", c)
		times = append(times, time.Since(start))
		requests := b.relay.requests.Swap(0)
		adds, most, bytes = adds+requests, max(most, requests), bytes+b.relay.bytes.Load()
		b.must("DEL", c)
		dels += b.relay.requests.Load()
	}
	slices.Sort(times)
	fmt.Printf("| %s | %d | %.1f, %d | %.0f | %d ms, %d ms | %.1f |\n", pool, leases, float64(adds)/float64(rounds), most, float64(bytes)/float64(rounds)/1024,
		times[rounds/2].Milliseconds(), times[rounds*95/100].Milliseconds(), float64(dels)/float64(rounds))
}

// outage times what Nomad does when the servers are silent: three ADDs and a DEL.
func (b *bench) outage() {
	m, _ := b.machine("node-a", 11)
	n := b.Network("outage", `"hostAccess": {}`, `"delegates": [`+macvlan(ranges4(110), b.relay.key)+`]`)
	c := call{on: m, network: n, container: b.container("blocked")}
	b.relay.set(silence)
	fmt.Print("\nWith the servers silent, under nomad-bridge-cni with hostAccess:")
	for _, command := range []string{"ADD", "ADD", "ADD", "DEL"} {
		start := time.Now()
		if _, err := b.try(command, c); (err == nil) != (command == "DEL") {
			b.T.Errorf("%s: %v", command, err)
		}
		fmt.Printf(" %s %.1f s", command, time.Since(start).Seconds())
	}
	fmt.Println()
}
