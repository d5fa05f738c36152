package bench

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/linux/conntrack"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/test/lab"
)

// TestPolicyCostOfCounting compares new connections with and without the chains that count them. Under an
// empty policy a connection costs least, so their share is greatest.
func TestPolicyCostOfCounting(t *testing.T) {
	p, err := planFromFlags(flag.CommandLine)
	if err != nil {
		t.Fatal(err)
	}
	// The outer subtest waits for the parallel one inside it.
	t.Run("nftables", func(t *testing.T) {
		t.Run("host", func(t *testing.T) {
			if lab.Isolate(t) {
				measureCounting(&policyBench{host: newHost(t, p, builtinNFTables)})
			}
		})
	})
}

func measureCounting(b *policyBench) {
	pairs, connections := 60, 1000
	if !b.plan.timed {
		pairs, connections = 2, 3
	}
	b.Must(os.Setenv("NETCONFPATH", lab.ConfDir))
	b.WritePolicy(`{"version": 1}`)
	b.use(builtinNFTables, 1)
	client, server := b.member(0), b.member(1)
	b.call(add, client)
	b.call(add, server)
	listener, to := b.listenIn(server)

	var conn nft.Conn
	defer conn.Close()
	counts := true
	// sample returns the processor time of one connection, in microseconds.
	sample := func(counting bool) (each float64) {
		if counting && !counts {
			b.apply()
		}
		if counts && !counting {
			b.Must(conn.DeleteChains(b.T.Context(), nft.Inet(tables.TableName(lab.PolicyFile)), []string{"count_passing", "count_to_host"}, nil))
		}
		counts = counting
		// A connection that takes the ports of one that was reset lately is not new to the kernel.
		tracked, err := conntrack.List(func(conntrack.Connection) bool { return true })
		b.Must(errors.Join(err, conntrack.Remove(tracked)))
		time.Sleep(b.plan.window / 2) // for the kernel to finish with all that
		b.Must(client.Do(func() (err error) {
			start := processorTime(unix.CLOCK_THREAD_CPUTIME_ID)
			for i := 0; i < connections && err == nil; i++ {
				err = handshake(listener, to)
			}
			each = float64(processorTime(unix.CLOCK_THREAD_CPUTIME_ID)-start) / float64(time.Microsecond) / float64(connections)
			return err
		}))
		return each
	}
	var without, with, ratios []float64
	for pair := range pairs {
		// Each state comes first in half of the pairs.
		times := map[bool]float64{}
		for _, counting := range []bool{pair%2 == 0, pair%2 != 0} {
			times[counting] = sample(counting)
		}
		without, with = append(without, times[false]), append(with, times[true])
		ratios = append(ratios, times[false]/times[true])
	}

	var seen struct{ Flows []struct{ Connections int } }
	b.Must(json.Unmarshal([]byte(b.Sh(lab.Binary()+" flows --json --config-dir "+lab.ConfDir)), &seen))
	if len(seen.Flows) != 1 || seen.Flows[0].Connections != pairs*connections {
		b.T.Fatalf("counted %v, want %d connections", seen.Flows, pairs*connections)
	}
	if b.plan.timed {
		fmt.Printf("\n%s\n", table([][]string{
			{"", "Not counted", "Counted", "Ratio of the rates"},
			{"A new connection (µs)", rounded(median(without)), rounded(median(with)), strconv.FormatFloat(median(ratios), 'f', 3, 64)},
		}))
	}
}

// processorTime reads the clock of this thread or process. That includes the kernel's work on its packets.
func processorTime(clock int32) time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(clock, &now) // It cannot fail for these clocks.
	return time.Duration(now.Nano())
}

// listenIn returns a listening socket of a container's, and its address.
func (b *policyBench) listenIn(server *container) (listener int, at unix.Sockaddr) {
	b.Must(server.Do(func() (err error) {
		if listener, err = streamSocket(); err != nil {
			return err
		}
		return errors.Join(unix.Bind(listener, &unix.SockaddrInet4{Port: lab.Port}), unix.Listen(listener, 16))
	}))
	var result struct {
		IPs []struct{ Address netip.Prefix }
	}
	b.Must(json.Unmarshal(server.result, &result))
	return listener, &unix.SockaddrInet4{Addr: result.IPs[0].Address.Addr().As4(), Port: lab.Port}
}
