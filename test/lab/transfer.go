package lab

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"sync"
	"time"
)

// Transfer sends a megabyte over TCP to host:port, and has the same come back. The
// connection must arrive at a free port of the receiver.
func (n *Netns) Transfer(host string, port int, receiver *Netns, receiverPort int) error {
	const timeout = 30 * time.Second
	network := "tcp6"
	if net.ParseIP(host).To4() != nil {
		network = "tcp4"
	}
	var listener net.Listener
	if err := receiver.Do(func() (err error) {
		listener, err = new(net.ListenConfig).Listen(n.h.T.Context(), network, ":"+strconv.Itoa(receiverPort))
		return err
	}); err != nil {
		return err
	}
	defer listener.Close()
	deadline := time.Now().Add(timeout)
	go func() {
		if in, err := listener.Accept(); err == nil {
			_ = errors.Join(in.SetDeadline(deadline), in.(*net.TCPConn).SetLinger(0))
			_, _ = io.Copy(in, in) // the sender notices a failure
			_ = in.Close()
		}
	}()
	out, err := n.Dial(TCP, host, port, timeout)
	if err != nil {
		return err
	}
	defer out.Close()
	data := bytes.Repeat([]byte("transfer"), 1<<17)
	got := make([]byte, len(data))
	_ = out.SetDeadline(deadline)
	go func() { _, _ = out.Write(data) }()
	if size, err := io.ReadFull(out, got); !bytes.Equal(got, data) {
		return errors.Join(fmt.Errorf("%d of %d bytes came back to %s from %s", size, len(data), n.Name, host), err)
	}
	return nil
}

// Stream sends datagrams to Port of host, each as a new flow, until stop is called. That
// fails the test if one of them got no answer from the server.
func (n *Netns) Stream(host, server string) (stop func()) {
	const pause, timeout, longest = 20 * time.Millisecond, 20 * time.Second, 20 * time.Minute
	done := make(chan struct{})
	var running sync.WaitGroup
	running.Go(func() {
		for sent := range longest / pause {
			if answer, err := n.ask(UDP, host, Port, timeout); err != nil || answer.Server != server {
				n.h.T.Errorf("datagram %d from %s to %s: answered by %q, want %q: %v", sent, n.Name, host, answer.Server, server, err)
				return
			}
			select {
			case <-done:
				return
			case <-time.After(pause):
			}
		}
	})
	stop = sync.OnceFunc(func() {
		close(done)
		running.Wait()
	})
	n.h.T.Cleanup(stop)
	return stop
}

// ReachAsItself is Reach for a path that must not translate the source address.
func (n *Netns) ReachAsItself(host string, port int, server string) (err error) {
	for _, protocol := range []Protocol{UDP, TCP} {
		if answer, askErr := n.Ask(protocol, host, port); askErr != nil || answer.Server != server || answer.Client != answer.Source {
			err = errors.Join(err, askErr, fmt.Errorf("%s from %s (%s) to %s port %d: answered by %q, want %q, which saw %s",
				protocol, n.Name, answer.Source, host, port, answer.Server, server, answer.Client))
		}
	}
	return err
}
