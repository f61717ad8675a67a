// Reads records of three tiles (sums, inputs, weights), and writes each one's sums after one multiply instruction.
// The tiles' height goes round from 1 to 16, and the rows beyond it are written back as they were read.
#include <stdio.h>

#include "amx/tiles.h"

using namespace splitfire;

int main() {
    if (!request_tiles()) return 1;
    uint8_t tiles[3][1024], config[64] = {1};
    for (int record = 0; fread(tiles, sizeof tiles, 1, stdin); ++record) {
        config[16] = config[18] = config[20] = 64;
        config[48] = config[49] = 1 + record % 16;
        config[50] = 16;
        load_tile_config(config);
        load_tile<0>(tiles[0], 64);
        stream_tile<1>(tiles[1], 64);
        load_tile<2>(tiles[2], 64);
        multiply_tiles<0, 1, 2>();
        store_tile<0>(tiles[0], 64);
        fwrite(tiles[0], sizeof tiles[0], 1, stdout);
    }
}
