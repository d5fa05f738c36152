// Package nomadtest imitates Nomad's variables, and a faulty way to them, for tests.
package nomadtest
