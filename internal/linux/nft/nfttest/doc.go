// Package nfttest prints tables for tests, in a syntax close to nft's. It needs no kernel, and
// knows only the expressions that our rules use. Unlike nft, it leaves out no test as implied.
package nfttest
